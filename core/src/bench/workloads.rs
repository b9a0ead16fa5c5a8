//! Rounds in which every byte is written and read, as in a program.

use std::time::{Duration, Instant};

use super::load::Load;
use super::test::{Error, Traffic, WINDOW};
use super::wire::{TAG, Wire};
use crate::{Atomic, Target, Ticket, Transport};

/// The key of the follower's window.
pub(super) const KEY: u64 = 1;
const SIGNAL: u64 = 2;
/// The first of a shuffled window's tags.
const TAGS: u64 = 3;
const MOST_WORK_NS: u64 = 1000;
const FEED_GAP: Duration = Duration::from_micros(25);
const AWAY: Duration = Duration::from_millis(2);

fn compute_until(end: Instant) -> Instant {
    loop {
        match Instant::now() {
            now if now >= end => return now,
            _ => {}
        }
    }
}

impl<T: Transport> Wire<T> {
    /// Gives the time that counts.
    pub fn workload(&mut self, load: &mut Load, rounds: u64) -> Result<Duration, Error> {
        let (start, mut timed) = (Instant::now(), Duration::ZERO);
        let mut tickets = Vec::with_capacity(if load.window > 1 { WINDOW } else { 0 });
        for _ in 0..rounds {
            load.round += 1;
            match load.test.traffic {
                Traffic::Call => timed += self.call(load)?,
                Traffic::Feed => timed += self.feed(load)?,
                Traffic::Overlap => timed += self.overlap(load)?,
                Traffic::Halo => self.halo(load)?,
                Traffic::Put => self.put(load, &mut tickets)?,
                Traffic::Get | Traffic::Add if !load.leads => {}
                Traffic::Get => self.get(load)?,
                Traffic::Add => self.add(load)?,
                _ if load.leads => self.send_window(load, &mut tickets)?,
                _ => self.receive_window(load, &mut tickets)?,
            }
        }
        Ok(match load.test.traffic {
            Traffic::Call => start.elapsed().saturating_sub(timed),
            Traffic::Feed | Traffic::Overlap => timed,
            _ => start.elapsed(),
        })
    }

    /// A word that passes from the side that `sends` to the other.
    pub fn signal(&mut self, sends: bool) -> Result<(), Error> {
        match sends {
            true => self.endpoint.send(self.peer, SIGNAL, &[0; 8])?,
            false => _ = self.endpoint.recv(SIGNAL, &mut [0; 8])?,
        }
        Ok(())
    }

    /// One message each way, with `work` before this side's.
    #[inline(always)]
    fn take_turns(&mut self, load: &mut Load, work: impl FnOnce()) -> Result<(), Error> {
        let (len, ticket) = (load.test.size, self.receive(TAG, load.incoming(0)));
        let receive =
            |wire: &mut Self, load: &Load| wire.wait(ticket, len).and_then(|()| load.read(0));
        if !load.leads {
            receive(self, load)?;
        }
        work();
        self.send_and_wait(load.write(0))?;
        if load.leads {
            receive(self, load)
        } else {
            Ok(())
        }
    }

    /// Gives the time that both sides were to work.
    fn call(&mut self, load: &mut Load) -> Result<Duration, Error> {
        let work = [0, 1].map(|side| Duration::from_nanos(load.draw(side) % MOST_WORK_NS));
        let own = work[usize::from(load.leads)];
        self.take_turns(load, || _ = compute_until(Instant::now() + own))?;
        Ok(work[0] + work[1])
    }

    fn feed(&mut self, load: &mut Load) -> Result<Duration, Error> {
        if !load.leads {
            return self.take_turns(load, || {}).map(|()| Duration::ZERO);
        }
        let due = load.due.unwrap_or_else(Instant::now);
        load.due = Some(due + FEED_GAP);
        self.take_turns(load, || _ = compute_until(due))?;
        Ok(due.elapsed())
    }

    fn halo(&mut self, load: &mut Load) -> Result<(), Error> {
        let ticket = self.receive(TAG, load.incoming(0));
        self.send_and_wait(load.write(0))?;
        self.wait(ticket, load.test.size)?;
        load.read(0)
    }

    fn overlap(&mut self, load: &mut Load) -> Result<Duration, Error> {
        if !load.leads {
            let bytes = load.write(0);
            self.signal(true)?;
            self.signal(false)?;
            let ticket = self.send(TAG, bytes);
            compute_until(Instant::now() + AWAY);
            ticket.map_or(Ok(()), |ticket| self.wait(ticket, bytes.len))?;
            return Ok(Duration::ZERO);
        }
        self.signal(false)?;
        let (start, ticket) = (Instant::now(), self.receive(TAG, load.incoming(0)));
        self.signal(true)?;
        self.wait(ticket, load.test.size)?;
        let took = start.elapsed();
        load.read(0).map(|()| took)
    }

    fn send_window(&mut self, load: &mut Load, tickets: &mut Vec<Ticket>) -> Result<(), Error> {
        for index in 0..load.window {
            tickets.extend(self.send(tag(load, index), load.write(index)));
        }
        if load.test.traffic == Traffic::Late {
            self.signal(true)?;
        }
        self.finish_all(tickets)?;
        self.signal(false)
    }

    fn receive_window(&mut self, load: &mut Load, tickets: &mut Vec<Ticket>) -> Result<(), Error> {
        if load.test.traffic == Traffic::Late {
            self.signal(false)?;
        }
        for turn in 0..load.window {
            let index = load.in_turn(turn);
            tickets.push(self.receive(tag(load, index), load.incoming(index)));
        }
        self.finish_all(tickets)?;
        (0..load.window).try_for_each(|index| load.read(index))?;
        self.signal(true)
    }

    fn finish_all(&mut self, tickets: &mut Vec<Ticket>) -> Result<(), Error> {
        Ok(tickets
            .drain(..)
            .try_for_each(|ticket| self.endpoint.finish(ticket).map(drop))?)
    }

    fn put(&mut self, load: &mut Load, tickets: &mut Vec<Ticket>) -> Result<(), Error> {
        for turn in 0..if load.leads { load.window } else { 0 } {
            let index = load.in_turn(turn);
            let at = Target::new(self.peer, KEY).at((index * load.stride) as u64);
            // SAFETY: as for the calls of `wire`.
            tickets.push(unsafe { self.endpoint.post_put_raw(at, &[load.write(index)], None) });
        }
        self.finish_all(tickets)?;
        self.signal(load.leads)?;
        (0..load.window)
            .filter(|_| !load.leads)
            .try_for_each(|index| load.read(index))?;
        self.signal(!load.leads)
    }

    fn get(&mut self, load: &mut Load) -> Result<(), Error> {
        // What the last round read must not pass for this one's.
        load.clear_incoming();
        // SAFETY: as for the calls of `wire`.
        let ticket = unsafe {
            self.endpoint
                .post_get_raw(Target::new(self.peer, KEY), &[load.incoming(0)])
        };
        self.wait(ticket, load.test.size)?;
        load.read(0)
    }

    fn add(&mut self, load: &mut Load) -> Result<(), Error> {
        match self
            .endpoint
            .atomic(Target::new(self.peer, KEY), Atomic::Add(1))?
        {
            earlier if load.round - 1 == earlier => Ok(()),
            earlier => Err(Error::Corrupt(format!(
                "addition {} found {earlier}",
                load.round
            ))),
        }
    }
}

fn tag(load: &Load, index: usize) -> u64 {
    match load.test.traffic {
        Traffic::Shuffled => TAGS + index as u64,
        _ => TAG,
    }
}
