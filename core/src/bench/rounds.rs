//! The timed loops, which are all of a benchmark that is compiled for each provider.

use std::time::Duration;

use super::load::{Load, STAMP};
use super::test::{Error, Test, Traffic, WINDOW};
use super::wire::{TAG, Wire};
use super::workloads::KEY;
use crate::{Access, Endpoint, Filter, Label, Peer, RawBytes, Transport};

const ORDER: u64 = 0;
/// How long a side that has failed waits for its peer.
const LINGER: Duration = Duration::from_millis(100);
const CLOSED: crate::Error = crate::Error::Invalid("the benchmark has failed already");

pub(super) trait Rounds {
    fn prepare(&mut self, test: &Test, leads: bool) -> Result<(), Error>;
    /// Tells the follower how many rounds come next. 0 ends the test, and the follower then answers
    /// with its count of registrations.
    fn order(&mut self, rounds: u64) -> Result<(), Error>;
    fn await_order(&mut self) -> Result<u64, Error>;
    /// Gives the time that counts, unless that is all of it.
    fn run(&mut self, rounds: u64) -> Result<Option<Duration>, Error>;
}

impl<T: Transport> Wire<T> {
    fn ping_pong<const LEADS: bool>(&mut self, load: &mut Load, rounds: u64) -> Result<(), Error> {
        let (outgoing, incoming) = (load.slot(&load.outgoing, 0), load.slot(&load.incoming, 0));
        for _ in 0..rounds {
            load.mark();
            let receive = self.receive(TAG, incoming);
            if LEADS {
                self.send_and_wait(outgoing)?;
            }
            self.wait(receive, incoming.len)?;
            if !LEADS {
                self.send_and_wait(outgoing)?;
            }
            load.check()?;
        }
        Ok(())
    }

    fn send_windows(&mut self, load: &mut Load, rounds: u64) -> Result<(), Error> {
        let (mut pending, peer) = (Vec::with_capacity(WINDOW), self.peer);
        for _ in 0..rounds {
            load.mark();
            let reply = self.receive(TAG, RawBytes::new(load.incoming.start, STAMP));
            let mut send_all = |endpoint: &mut Endpoint<T>| {
                for index in 0..load.window {
                    let bytes = load.slot(&load.outgoing, index);
                    // SAFETY: as for the calls of `wire`.
                    if let Some(ticket) = unsafe { endpoint.post_send_raw(peer, TAG, &[bytes]) } {
                        pending.push(ticket);
                    }
                }
            };
            match load.test.batch {
                true => self.endpoint.batch(send_all),
                false => send_all(&mut self.endpoint),
            }
            for ticket in pending.drain(..) {
                self.wait(ticket, load.test.size)?;
            }
            self.wait(reply, STAMP)?;
        }
        Ok(())
    }

    fn receive_windows(&mut self, load: &mut Load, rounds: u64) -> Result<(), Error> {
        let mut pending = Vec::with_capacity(WINDOW);
        for _ in 0..rounds {
            load.mark();
            let slots = (0..load.window).map(|index| load.slot(&load.incoming, index));
            pending.extend(slots.map(|slot| self.receive(TAG, slot)));
            for ticket in pending.drain(..) {
                self.wait(ticket, load.test.size)?;
            }
            load.check()?;
            self.send_and_wait(RawBytes::new(load.outgoing.start, STAMP))?;
        }
        Ok(())
    }
}

pub(super) struct Runner<T: Transport> {
    /// First, so that it is dropped before the memory.
    wire: Option<Wire<T>>,
    load: Option<Load>,
}

impl<T: Transport> Runner<T> {
    pub fn new(endpoint: Endpoint<T>, peer: Peer) -> Self {
        let (wire, load) = (Some(Wire { endpoint, peer }), None);
        Self { wire, load }
    }

    /// Runs a step, and keeps the endpoint only if it succeeds.
    fn step<R>(
        &mut self,
        step: impl FnOnce(&mut Wire<T>, &mut Option<Load>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let result = step(self.wire.as_mut().ok_or(CLOSED)?, &mut self.load);
        if result.is_err()
            && let Some(mut wire) = self.wire.take()
        {
            wire.endpoint.set_timeout(Some(LINGER));
        }
        result
    }
}

impl<T: Transport> Rounds for Runner<T> {
    fn prepare(&mut self, test: &Test, leads: bool) -> Result<(), Error> {
        self.step(|wire, load| {
            wire.endpoint.revoke(KEY.into());
            *load = None;
            let load = load.insert(Load::new(*test, leads, &mut |len| {
                wire.endpoint.alloc(len)
            })?);
            if matches!(test.traffic, Traffic::Put | Traffic::Get | Traffic::Add) {
                // SAFETY: the window is revoked, or the endpoint dropped, before the memory goes.
                unsafe {
                    wire.endpoint
                        .register_raw(KEY.into(), load.as_window(), Access::ReadWrite)
                }?;
                wire.signal(!leads)?;
            }
            Ok(())
        })
    }

    fn order(&mut self, rounds: u64) -> Result<(), Error> {
        let label = Label::tag(ORDER).with_data(rounds);
        self.step(|wire, load| {
            load.iter_mut().for_each(|load| load.due = None);
            Ok(wire.endpoint.send(wire.peer, label, &[])?)
        })
    }

    fn await_order(&mut self) -> Result<u64, Error> {
        self.step(|wire, _| {
            let filter = Filter::tag(ORDER).from_peer(wire.peer);
            let order = wire.endpoint.recv(filter, &mut [])?.data;
            order.ok_or_else(|| Error::Corrupt("a message lost its immediate data".into()))
        })
    }

    fn run(&mut self, rounds: u64) -> Result<Option<Duration>, Error> {
        self.step(|wire, load| {
            let load = load.as_mut().ok_or(CLOSED)?;
            match (load.test.traffic, load.leads) {
                (Traffic::PingPong, true) => wire.ping_pong::<true>(load, rounds),
                (Traffic::PingPong, false) => wire.ping_pong::<false>(load, rounds),
                (Traffic::Stream, true) => wire.send_windows(load, rounds),
                (Traffic::Stream, false) => wire.receive_windows(load, rounds),
                _ => return wire.workload(load, rounds).map(Some),
            }
            .map(|()| None)
        })
    }
}
