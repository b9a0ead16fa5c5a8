//! Cases on the ways to wait.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::side::{Check, Side, ensure, numbered, refused, same, stalled};
use crate::{Error, Event, Stall, Transport};

/// Long enough for the other side to fall asleep.
const PAUSE: Duration = Duration::from_millis(2);
/// An endpoint wakes by itself about once a second, which would hide a lost wake-up.
const LATE: Duration = Duration::from_millis(900);
const WAKE_UPS: u64 = 5;

/// A wait that times out can be repeated, and loses nothing.
pub fn timeouts<T: Transport>(side: &mut Side<T>) -> Check {
    let lost_nothing = |error: &Error| matches!(error, Error::TimedOut(Stall::Waiting));
    for (tag, len) in numbered(&side.sizes.few) {
        if side.active {
            side.meet()?;
            side.send_all(&[(tag, len), (tag, len)])?;
            continue;
        }
        let (endpoint, mut buffer) = (&mut side.endpoint, vec![0; len]);
        let early = endpoint.within(PAUSE, |endpoint| endpoint.recv(tag, &mut buffer));
        refused("a receive with no send", early, lost_nothing)?;
        let ticket = endpoint.post_recv(tag, buffer);
        let early = endpoint.within(PAUSE, |endpoint| endpoint.wait(ticket));
        refused("a wait with no send", early.map(drop), lost_nothing)?;
        side.meet()?;
        side.collect(ticket, tag, len)?;
        side.receive(tag, tag, len)?;
    }
    Ok(())
}

/// Each enqueued operation is reported once, with its number.
pub fn events<T: Transport>(side: &mut Side<T>) -> Check {
    let mut open = numbered(&side.sizes.few);
    for &(tag, len) in &open {
        let ticket = match side.active {
            true => side.post_send(tag, len),
            false => side.endpoint.post_recv(tag, vec![0; len]),
        };
        side.endpoint.enqueue(ticket, tag);
    }
    while !open.is_empty() {
        let event = match open.len() % 2 {
            0 => side.endpoint.next_event()?,
            _ => side.until("an event", |side| Ok(side.endpoint.try_next_event()))?,
        };
        match event {
            Event::Done {
                context,
                completion,
            } => {
                let at = open.iter().position(|&(tag, _)| tag == context);
                let at = at.ok_or_else(|| format!("an event has the stray number {context}"))?;
                let (tag, len) = open.swap_remove(at);
                side.verify(completion.result?, &completion.buffer.into_vec(), tag, len)?;
            }
            Event::Arrived(peer) => same("the peer that arrived", peer, side.peer)?,
            Event::Gone(gone) => return Err(Error::PeerGone(gone).into()),
            Event::Blocked(_) | Event::Rerouted(_) => {}
        }
    }
    Ok(())
}

/// Repeats a round trip whose reply comes after a pause, and fails if it is always slow.
fn wake_ups<T: Transport>(side: &mut Side<T>, receive: fn(&mut Side<T>, u64) -> Check) -> Check {
    let mut fastest = Duration::MAX;
    for tag in 1..=WAKE_UPS {
        let start = Instant::now();
        if side.active {
            side.receive(0, 0, 0)?;
            std::thread::sleep(PAUSE);
            side.send(tag, 8)?;
        } else {
            side.send(0, 0)?;
            receive(side, tag)?;
        }
        fastest = fastest.min(start.elapsed());
    }
    ensure!(
        side.active || fastest < LATE,
        "a message does not wake its receiver: the fastest of {WAKE_UPS} took {fastest:?}"
    );
    Ok(())
}

/// A program can sleep on the descriptor, and a message wakes it.
pub fn descriptor<T: Transport>(side: &mut Side<T>) -> Check {
    side.endpoint.wait_fd()?;
    side.until("a moment to sleep", |side| {
        side.endpoint.progress();
        Ok(side.endpoint.arm().then_some(()))
    })?;
    wake_ups(side, |side, tag| {
        let (ticket, start) = (side.endpoint.post_recv(tag, vec![0; 8]), Instant::now());
        let limit = Timespec::try_from(side.timeout).ok();
        while start.elapsed() < side.timeout {
            if let Some(completion) = side.endpoint.test(ticket) {
                return side.verify(completion.result?, &completion.buffer.into_vec(), tag, 8);
            }
            if side.endpoint.arm() {
                let fd = side.endpoint.wait_fd()?;
                // A signal only makes the loop look again.
                let _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], limit.as_ref());
            }
        }
        Err(stalled("a message"))
    })
}

/// Every protocol works under the session's way of waiting.
pub fn ping_pong<T: Transport>(side: &mut Side<T>) -> Check {
    let short = vec![8; side.times(100) as usize];
    for (tag, len) in numbered(&[short, side.sizes.few.clone()].concat()) {
        if side.active {
            side.send(tag, len)?;
        }
        side.receive(tag, tag, len)?;
        if !side.active {
            side.send(tag, len)?;
        }
    }
    wake_ups(side, |side, tag| side.receive(tag, tag, 8).map(drop))
}
