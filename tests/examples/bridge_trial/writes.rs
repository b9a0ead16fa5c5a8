//! Puts that the provider performs.

use tautline::{Access, Atomic, Denial, Error, Filter, Peer, Target};

use crate::peer::{DATA, GREETING, LONG};
use crate::{Endpoint, Result, Trial};

/// What the `host` role is asked to do.
const STAY: u8 = 0;
const REOPEN: u8 = 1;

fn ask(here: &mut Endpoint, peer: Peer, what: u8) -> Result<Target> {
    let mut key = [0; 8];
    here.send(peer, DATA, &[what])?;
    here.recv(Filter::tag(DATA).from_peer(peer), &mut key)?;
    Ok(Target::new(peer, u64::from_le_bytes(key)))
}

/// Writes bytes and reads them back, twice since a window's first use goes by frames.
fn exchange(here: &mut Endpoint, at: Target, len: usize) -> Result {
    let (mut bytes, mut got) = (vec![0; len], vec![0; len]);
    for _ in 0..2 {
        fastrand::fill(&mut bytes);
        here.put(at, &bytes)?;
        here.get(at, &mut got)?;
        assert!(got == bytes, "a put of {len} bytes differs");
    }
    Ok(())
}

impl Trial {
    /// Puts of each kind go by RMA, and atomics by frames beside them.
    pub fn writes(&self) -> Result {
        let mut here = self.open()?;
        let (_process, peer, _) = self.start(&mut here, "host")?;
        let window = ask(&mut here, peer, STAY)?;
        for len in [1, 4096, 4097, LONG - 3] {
            exchange(&mut here, window.at(3), len)?;
        }
        assert_eq!(here.window_route(window)?.mode, "messages and RMA");
        assert_eq!(here.counters().fallbacks, 0);
        here.put(window, &7u64.to_ne_bytes())?;
        assert_eq!(here.atomic(window, Atomic::Add(1u64))?, 7);
        Ok(())
    }

    /// A put that was meant for a closed window is refused, and spares a new one on the same memory.
    pub fn reopens(&self) -> Result {
        let mut here = self.open()?;
        let (_process, peer, _) = self.start(&mut here, "host")?;
        let mut window = ask(&mut here, peer, STAY)?;
        for _ in 0..5 {
            exchange(&mut here, window, 8)?;
            let closed = std::mem::replace(&mut window, ask(&mut here, peer, REOPEN)?);
            here.put(window, &[1; 8])?;
            let (denied, mut got) = (here.put(closed, &[2; 8]), [0; 8]);
            assert!(
                matches!(denied, Err(Error::Denied(Denial::Key))),
                "{denied:?}"
            );
            here.get(window, &mut got)?;
            assert_eq!(got, [1; 8]);
        }
        Ok(())
    }

    /// Keeps a writable window, and tells its key.
    pub fn host(&self, parent: tautline::Address) -> Result {
        let mut here = self.open()?;
        let (peer, memory) = (here.peer(&parent)?, here.alloc(LONG)?);
        let mut key = here.register(&memory, Access::ReadWrite);
        here.send(peer, GREETING, &[0; 8])?;
        loop {
            let mut what = [STAY];
            here.recv(DATA, &mut what)?;
            if what == [REOPEN] {
                here.revoke(key);
                key = here.register(&memory, Access::ReadWrite);
            }
            here.send(peer, DATA, &u64::from(key).to_le_bytes())?;
        }
    }
}
