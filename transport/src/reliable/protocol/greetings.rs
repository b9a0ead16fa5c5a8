//! Taking the packets that make and test connections, and answering them.

use tautline_hw::shared::{Landing, Payload};
use zerocopy::{FromBytes, IntoBytes};

use super::Nanos;
use super::connection::{send_greeting, sum};
use super::switchboard::Switchboard;
use super::wire::{self, Context, Greeting, Head, Purpose, Reason};
use crate::datagram::{Datagram, MIN_BODY};
use crate::{Address, LossKind};

/// Work that needs the link, which is lent out while packets arrive.
pub enum Errand<P> {
    Answer {
        caller: Address,
        nonce: u64,
        slot: u32,
    },
    Deny {
        origin: Option<P>,
        nonce: u64,
        greeting: Greeting,
        /// The nonce that this end no longer has, or 0 in answer to a hello.
        denied: u64,
        reason: Reason,
    },
}

impl<D: Datagram> Switchboard<D> {
    /// Takes a hello, a probe or a reset. `None` rejects it.
    #[cold]
    pub(super) fn greeting(
        &mut self,
        head: Head,
        purpose: Purpose,
        body: Payload<'_>,
        now: Nanos,
        origin: impl FnOnce() -> Option<D::Path>,
    ) -> Option<()> {
        let mut bytes = [0; MIN_BODY];
        let len = Landing::from(&mut bytes[..]).copy_from(body);
        let context = Context {
            sum: sum::<D>(&bytes[..len]),
            seq: head.seq(0),
            ack: head.ack(0),
            key: 0,
        };
        head.is_genuine(context).then_some(())?;
        let (greeting, rest) = Greeting::read_from_prefix(&bytes[..len]).ok()?;
        let nonce = head.word();
        let connection = self.connections.get_mut(head.slot());
        let proven = connection.filter(|connection| connection.nonce == greeting.proof.get());
        let (denied, reason) = match (purpose, proven) {
            (Purpose::Hello, _) if greeting.to != self.identity.id => (0, Reason::Gone),
            (Purpose::Hello, _) if greeting.proof != self.identity.secret => (0, Reason::Refused),
            (Purpose::Hello, _) => {
                self.errands.push(Errand::Answer {
                    caller: Address::from_bytes(rest).ok()?,
                    nonce,
                    slot: greeting.slot.get(),
                });
                return Some(());
            }
            (Purpose::Probe, Some(connection))
                if nonce != 0 && (!connection.is_open || connection.far.nonce == nonce) =>
            {
                if !connection.is_open {
                    connection.pair(nonce, greeting.slot.get());
                    connection.open();
                }
                connection.was_heard = true;
                connection.receiver.ack_at = now;
                self.touch(head.slot());
                return Some(());
            }
            (Purpose::Probe, _) => (greeting.proof.get(), Reason::Gone),
            (_, proven) => {
                let connection = proven?;
                let far_nonce = connection.far.nonce * u64::from(connection.is_open);
                (far_nonce == nonce).then_some(())?;
                connection.end(Reason::loss(head.kind()), now);
                self.touch(head.slot());
                return Some(());
            }
        };
        if self.upkeep.admit_denial() {
            self.errands.push(Errand::Deny {
                origin: origin(),
                nonce,
                greeting,
                denied,
                reason,
            });
        }
        None
    }

    #[cold]
    pub(super) fn run_errands(&mut self, link: &mut D, now: Nanos) {
        let mut errands = std::mem::take(&mut self.errands);
        for errand in errands.drain(..) {
            match errand {
                Errand::Answer {
                    caller,
                    nonce,
                    slot,
                } => self.answer(link, &caller, (nonce, slot), now),
                Errand::Deny {
                    origin,
                    nonce,
                    greeting,
                    denied,
                    reason,
                } => {
                    let known = self.by_id.get(&greeting.from.get());
                    let known = known.map(|&slot| &self.connections[slot as usize].path);
                    if let Some(path) = origin.as_ref().or(known) {
                        let reply = Greeting {
                            proof: nonce.into(),
                            ..Greeting::default()
                        };
                        let ends = (denied, greeting.slot.get() % wire::SLOTS as u32);
                        let what = (Purpose::Reset, reason);
                        let _ = send_greeting(link, path, what, ends, reply.as_bytes());
                    }
                }
            }
        }
        self.errands = errands;
    }

    fn answer(&mut self, link: &mut D, caller: &Address, (nonce, at): (u64, u32), now: Nanos) {
        let is_new = !self.by_id.contains_key(&caller.identity().id);
        if is_new && !self.upkeep.admit_caller() {
            return;
        }
        match self.find_or_add(link, caller) {
            Ok(slot) => {
                let connection = &mut self.connections[slot];
                if !connection.is_open {
                    connection.pair(nonce, at);
                }
                // On an open connection this finds out whether the caller has given that one up.
                connection.owes_probe = true;
                self.serve(link, slot, now);
            }
            Err(loss) if loss.kind == LossKind::Limit => self.starved = Some(loss.detail),
            Err(_) => self.rejected += 1,
        }
    }
}
