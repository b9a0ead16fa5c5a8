//! Bursts that close the receiver's TCP window at a different place each time. The lab turns the
//! kernel's tuning of buffers off, so that more of them do.

use std::time::{Duration, Instant};

use crate::peer::DATA;
use crate::{Endpoint, Result, Trial};

/// Fills the path before the receiver first polls, and checks that everything arrives.
fn burst(from: &mut Endpoint, to: &mut Endpoint, random: &mut fastrand::Rng) -> Result {
    let peer = from.peer(&to.address())?;
    let lens = [(); 64].map(|()| random.usize(4000..4100));
    let receives = lens.map(|len| to.post_recv(DATA, vec![0; len]));
    let sends = lens.map(|len| from.post_send(peer, DATA, vec![len as u8; len]));
    for _ in 0..100 {
        from.progress();
    }
    let deadline = Instant::now() + Duration::from_secs(30);
    for (len, ticket) in lens.into_iter().zip(receives) {
        let done = loop {
            match to.test(ticket) {
                Some(done) => break done,
                None if Instant::now() > deadline => return Err("the link has stalled".into()),
                None => from.progress(),
            };
        };
        done.result?;
        assert!(done.buffer.into_vec() == vec![len as u8; len]);
    }
    for ticket in sends {
        from.wait(ticket)?.result?;
    }
    Ok(())
}

impl Trial {
    /// Traffic goes on over a socket that libfabric accepted, and over one that it dialled.
    pub fn floods(&self) -> Result {
        let mut random = fastrand::Rng::with_seed(5);
        let mut sender = self.open()?;
        // Buffers still grow when they overflow, so each receiver takes only a few bursts.
        for port in 7000..7100 {
            // libfabric answers on the caller's connection only if it knows the port from before.
            for socket in ["accepted", "dialled"] {
                let mut receiver = self.config.clone().ports(port..=port).open_as(self.spec)?;
                burst(&mut receiver, &mut sender, &mut random)?;
                (0..12)
                    .try_for_each(|_| burst(&mut sender, &mut receiver, &mut random))
                    .map_err(|error| format!("{socket} socket, port {port}: {error}"))?;
                // Closing waits for the sender's acknowledgement.
                let closing = std::thread::spawn(|| drop(receiver));
                while !closing.is_finished() {
                    sender.progress();
                }
            }
        }
        Ok(())
    }
}
