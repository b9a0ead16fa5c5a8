//! What is tried. Each trial panics or returns an error if it fails.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tautline::{Denial, Error, Event, Filter, LossKind, Peer, Target};

use crate::peer::{
    DATA, GREETING, LAST_MESSAGES, LONG, PAUSE, SHORT, last_message, message, pass_time,
};
use crate::{Endpoint, Result, Trial};

fn echo(here: &mut Endpoint, peer: Peer, sent: &[u8]) -> tautline::Result<()> {
    let mut got = vec![!0; sent.len()];
    here.send(peer, DATA, sent)?;
    here.recv(Filter::tag(DATA).from_peer(peer), &mut got)?;
    assert!(got == sent, "an echo of {} bytes differs", sent.len());
    Ok(())
}

impl Trial {
    /// A peer is killed at a random point of its traffic, and a bystander carries on.
    pub fn kills(&self) -> Result {
        // Only on this host is an exit sure to be reported; elsewhere it may pass for silence.
        let config = self
            .config
            .clone()
            .unreachable_after(Duration::from_secs(5));
        let mut here: Endpoint = config.open_as(self.spec)?;
        let (_process, bystander, _) = self.start(&mut here, "echo")?;
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..std::env::var("KILLS")?.parse()? {
            let (mut process, victim, _) = self.start(&mut here, "echo")?;
            let delay = Duration::from_micros(random.u64(..30_000));
            let killer = std::thread::spawn(move || {
                std::thread::sleep(delay);
                process.0.kill().map(|()| Instant::now())
            });
            let mut echoes = (0..).map(|number| echo(&mut here, victim, &message(number)));
            let Some(Err(Error::PeerGone(gone))) = echoes.find(|echo| echo.is_err()) else {
                return Err("the kill did not end the traffic with PeerGone".into());
            };
            let killed = killer.join().expect("it does not panic")?;
            println!("after {:?}: {gone}", killed.elapsed());
            assert!(gone.loss.kind == LossKind::Exited || !self.launcher.is_empty());
            (0..4).try_for_each(|number| echo(&mut here, bystander, &message(number)))?;
        }
        Ok(())
    }

    /// A peer that exits right after a flush has lost nothing.
    pub fn exit(&self) -> Result {
        let config = self
            .config
            .clone()
            .unreachable_after(Duration::from_secs(5));
        let mut here: Endpoint = config.open_as(self.spec)?;
        let (mut process, peer, _) = self.start(&mut here, "quit")?;
        while process.0.try_wait()?.is_none() {
            here.progress();
            std::thread::sleep(Duration::from_micros(200));
        }
        assert!(process.0.wait()?.success());
        let (filter, mut got) = (Filter::tag(DATA).from_peer(peer), [0; 2048]);
        for number in 0..LAST_MESSAGES {
            let len = here.recv(filter, &mut got)?.len;
            assert_eq!(got[..len], last_message(number));
        }
        assert!(matches!(
            here.recv(filter, &mut got),
            Err(Error::PeerGone(_))
        ));
        Ok(())
    }

    /// A stopped peer survives a wait within the limit, and is unreachable after it.
    pub fn silence(&self) -> Result {
        let config = self
            .config
            .clone()
            .unreachable_after(Duration::from_secs(4));
        let mut here: Endpoint = config.open_as(self.spec)?;
        let (process, peer, _) = self.start(&mut here, "echo")?;
        let signal = |signal| kill_process(Pid::from_child(&process.0), signal);
        let filter = Filter::tag(DATA).from_peer(peer);
        signal(Signal::STOP)?;
        let waited = here.within(Duration::from_secs(1), |here| here.recv(filter, &mut []));
        assert!(matches!(waited, Err(Error::TimedOut(_))), "{waited:?}");
        signal(Signal::CONT)?;
        echo(&mut here, peer, &message(3))?;
        signal(Signal::STOP)?;
        match here.recv(filter, &mut []) {
            Err(Error::PeerGone(gone)) if gone.loss.kind == LossKind::Unreachable => Ok(()),
            other => Err(format!("{other:?}").into()),
        }
    }

    /// Long messages and gets use RMA, and a revoked window is refused on a connection that lasts.
    pub fn reads(&self) -> Result {
        let mut here = self.open()?;
        let (_process, peer, key) = self.start(&mut here, "echo")?;
        assert_eq!(here.route(peer)?.mode, "messages and RMA");
        let (window, mut got) = (Target::new(peer, key), vec![0; LONG]);
        for _ in 0..3 {
            got.fill(0);
            here.get(window, &mut got)?;
            assert!(got == message(3));
            echo(&mut here, peer, &got)?;
        }
        assert_eq!(here.counters().fallbacks, 0);
        echo(&mut here, peer, &[])?;
        let denied = here.get(window, &mut got);
        assert!(
            matches!(denied, Err(Error::Denied(Denial::Key))),
            "{denied:?}"
        );
        Ok(echo(&mut here, peer, &message(3))?)
    }

    /// Long messages go between the users' buffers, and a send that is given up harms no other.
    pub fn bodies(&self) -> Result {
        let mut here = self.open()?;
        let (process, peer, _) = self.start(&mut here, "echo")?;
        let (_process, bystander, _) = self.start(&mut here, "echo")?;
        assert_eq!(here.route(peer)?.mode, "messages and tagged bodies");
        for _ in 0..3 {
            echo(&mut here, peer, &message(3))?;
        }
        assert_eq!(here.counters().fallbacks, 0);
        // Its answer has been asked for when it stops, and the buffer is then unmapped.
        here.send(peer, DATA, &message(3))?;
        let filter = Filter::tag(DATA).from_peer(peer);
        here.probe(filter)?;
        kill_process(Pid::from_child(&process.0), Signal::STOP)?;
        let mut pages = memmap2::MmapMut::map_anon(LONG)?;
        let _ = here.within(PAUSE, |here| here.recv(filter, &mut pages));
        drop(pages);
        kill_process(Pid::from_child(&process.0), Signal::CONT)?;
        (0..20).try_for_each(|number| echo(&mut here, bystander, &message(number)))?;
        Ok(())
    }

    /// A first message to a peer that is dead is refused, and one to a peer that is stopped waits.
    pub fn strangers(&self) -> Result {
        let mut here = self.open()?;
        let (dead, stopped) = (self.start_stranger()?.1, self.start_stranger()?);
        let ask = |here: &mut Endpoint, address| {
            let peer = here.peer(address)?;
            here.send(peer, DATA, &[])?;
            here.recv(Filter::tag(DATA).from_peer(peer), &mut [])
        };
        let refused = ask(&mut here, &dead);
        assert!(matches!(refused, Err(Error::PeerGone(_))), "{refused:?}");
        kill_process(Pid::from_child(&stopped.0.0), Signal::STOP)?;
        // The suites give PSM one second to connect.
        let waited = here.within(Duration::from_secs(2), |here| ask(here, &stopped.1));
        assert!(matches!(waited, Err(Error::TimedOut(_))), "{waited:?}");
        kill_process(Pid::from_child(&stopped.0.0), Signal::CONT)?;
        ask(&mut here, &stopped.1)?;
        Ok(())
    }

    /// A peer returns after one side has had time to forget the other, and the other has not.
    pub fn returns(&self) -> Result {
        let mut here = self.open()?;
        let (_process, mut peer, _) = self.start(&mut here, "return")?;
        for sleeps in [false, true] {
            echo(&mut here, peer, &message(3))?;
            while !matches!(here.next_event()?, Event::Gone(gone) if gone.peer == peer) {}
            pass_time(&mut here, sleeps);
            peer = loop {
                match here.recv(GREETING, &mut []) {
                    Err(Error::PeerGone(_)) => {}
                    result => break result?.peer,
                }
            };
        }
        echo(&mut here, peer, &message(3))?;
        assert_eq!(here.counters().fallbacks, 0);
        Ok(())
    }

    /// No spec that safe code can make turns RMA on for a provider that reads in user space.
    pub fn unvouched(&self) -> Result {
        let limits = &[
            ("max_frame", 4096),
            ("max_eager", 4096),
            ("max_copy", 1 << 20),
        ];
        let spec = Box::leak(Box::new(tautline::select::Spec {
            limits,
            ..*self.spec
        }));
        let open = || {
            self.config
                .open_as::<tautline::providers::bridge::Bridge>(spec)
        };
        let (mut here, there) = (open()?, open()?);
        let peer = here.peer(&there.address())?;
        assert_eq!(here.route(peer)?.mode, "messages");
        Ok(())
    }

    /// A peer survives freeing a window while a get of it waits behind longer ones.
    pub fn revokes(&self) -> Result {
        let mut here = self.open()?;
        let (_process, peer, key) = self.start(&mut here, "lend")?;
        let long = Target::new(peer, key);
        for _ in 0..3 {
            let mut key = [0; 8];
            here.recv(Filter::tag(DATA).from_peer(peer), &mut key)?;
            let short = Target::new(peer, u64::from_le_bytes(key));
            // A window's first use goes by frames.
            for window in [long, short, long, short] {
                here.get(window, &mut [0; SHORT])?;
            }
            let ahead = [(); 8].map(|()| here.post_get(long, vec![0; LONG]));
            let behind = here.post_get(short, vec![0; SHORT]);
            // Enough to send the requests, and too few to take the answers.
            for _ in 0..16 {
                here.progress();
            }
            here.try_send(peer, DATA, &[])?;
            std::thread::sleep(PAUSE);
            for ticket in ahead {
                here.wait(ticket)?.result?;
            }
            match here.wait(behind)?.result {
                Ok(_) | Err(Error::Denied(Denial::Key)) => here.send(peer, DATA, &[])?,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// A peer that leaves and comes back at once is seen to do both.
    pub fn reconnects(&self) -> Result {
        let mut here = self.open()?;
        let (_process, mut peer, _) = self.start(&mut here, "flit")?;
        for number in 0..20 {
            here.send(peer, DATA, &[])?;
            while !matches!(here.next_event()?, Event::Gone(gone) if gone.peer == peer) {}
            let ticket = here.post_recv(GREETING, vec![0]);
            let done = loop {
                if let Some(done) = here.test(ticket) {
                    break done;
                }
            };
            peer = done.result?.peer;
            assert_eq!(done.buffer.into_vec(), [number]);
        }
        Ok(())
    }

    /// Loading libfabric and its vendors' libraries leaves no signal handler behind.
    pub fn signals(&self) -> Result {
        let caught = || -> Result<String> {
            let status = std::fs::read_to_string("/proc/self/status")?;
            let line = status.lines().find(|line| line.starts_with("SigCgt"));
            // The rest are real-time signals, some of which the C library uses for threads.
            Ok(line.ok_or("no SigCgt")?.chars().rev().take(8).collect())
        };
        let before = caught()?;
        let _endpoint = self.open()?;
        assert_eq!(caught()?, before);
        Ok(())
    }
}
