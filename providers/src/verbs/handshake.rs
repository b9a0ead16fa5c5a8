//! Making and ending connections, with notes that may be lost or repeated.
//!
//! A `hello` and a `welcome` each describe their sender's queue pair. A side may send frames once
//! a note echoes its serial, since the peer has then joined. Two crossing hellos need no tie-break.

use std::time::Duration;

use tautline_transport::os::coarse_now;
use tautline_transport::{Address, Loss, LossKind, PeerId, Sink};

use super::completions::CONTROL;
use super::connection::{Connection, Greeting, Phase};
use super::door::{locator_in, port_of};
use super::spec::{Immediate, Note, Step};
use super::{CHORE_INTERVAL, Connected, Purpose, Queues, Way};

/// The most notes that one call reads.
const BUDGET: usize = 256;
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const CLOSED_KEPT: usize = 256;

impl<Q: Queues> Connected<Q> {
    pub(super) fn call(
        &mut self,
        peer: PeerId,
        address: &Address,
        own: &Address,
    ) -> Result<(), Loss> {
        self.add(peer, address, Some(*own))?;
        self.tell(peer, Step::HELLO);
        Ok(())
    }

    pub(super) fn hang_up(&mut self, peer: PeerId) {
        self.tell(peer, Step::GOODBYE);
        self.unsettled.retain(|other| *other != peer);
        let Some(connection) = self.connections.remove(peer) else {
            return;
        };
        let identity = connection.greeting.address.identity().id;
        self.by_identity.remove(&identity);
        self.remember_closed(identity, connection.greeting.their_serial);
        if let Some(lane) = connection.lane.into_pair() {
            self.pairs.retire(lane);
        }
        self.pairs.retire(connection.messages);
    }

    /// Handles the notes that have come, and says whether there were any.
    pub(super) fn read_notes(&mut self, sink: &mut impl Sink) -> bool {
        for read in 0..BUDGET {
            match self.door.receive() {
                None => return read > 0,
                Some(Some(note))
                    if note.secret() == self.setup.identity.secret && note.serial() != 0 =>
                {
                    self.read_note(&note, sink)
                }
                Some(_) => self.rejected += 1,
            }
        }
        true
    }

    /// Repeats unanswered notes, and gives up on peers that have been silent too long.
    pub(super) fn repeat_notes(&mut self, now: Duration) {
        for peer in self.unsettled.clone() {
            let Some(Connection {
                phase, greeting, ..
            }) = self.connections.get_mut(peer)
            else {
                continue;
            };
            let step = match phase {
                Phase::Calling => Step::HELLO,
                Phase::Answering => Step::WELCOME,
                Phase::Open | Phase::Ended(_) => continue,
            };
            let waited = now.saturating_sub(greeting.began);
            if waited > self.setup.silence {
                let why = format!(
                    "it has not answered on {} for {waited:.0?}; check that it runs and polls, on the same fabric",
                    self.nic.name
                );
                self.lose(peer, Loss::new(LossKind::Unreachable, why));
            } else if now >= greeting.repeat_at {
                greeting.repeat_at = now + waited.min(LONGEST_PAUSE);
                self.tell(peer, step);
            }
        }
    }

    fn add(&mut self, peer: PeerId, address: &Address, own: Option<Address>) -> Result<(), Loss> {
        let locator = locator_in(address).ok_or_else(|| Loss::misbehaved("a malformed address"))?;
        if peer.0 >= CONTROL {
            return Err(Loss::new(
                LossKind::Limit,
                format!("an endpoint has at most {CONTROL} peers"),
            ));
        }
        let messages = self.pairs.create(peer, Purpose::Messages)?;
        self.serial += 1;
        let began = coarse_now();
        let greeting = Greeting {
            address: *address,
            locator,
            own,
            serial: self.serial,
            their_serial: 0,
            began,
            repeat_at: began + CHORE_INTERVAL,
        };
        let way = Way {
            port: port_of(&locator),
            ..Way::offered_by(&self.nic)
        };
        self.connections
            .insert(peer, Connection::new(messages, way, greeting));
        self.by_identity.insert(address.identity().id, peer);
        self.unsettle(peer);
        Ok(())
    }

    fn note(&self, step: Step) -> Note {
        let Way { mtu, reads, .. } = Way::offered_by(&self.nic);
        Note::new()
            .with_step(step)
            .with_sender(self.setup.identity.id)
            .with_mtu(mtu)
            .with_reads(reads)
    }

    fn tell(&mut self, peer: PeerId, step: Step) {
        let Some(Connection {
            greeting,
            messages,
            received,
            ..
        }) = self.connections.get(peer)
        else {
            return;
        };
        let mut note = (self.note(step).with_label(peer.0))
            .with_end(u64::from_le_bytes(zerocopy::transmute!(messages.end)))
            .with_received(*received)
            .with_serial(greeting.serial)
            .with_answers(greeting.their_serial);
        if let (Step::HELLO, Some(own)) = (step, greeting.own) {
            note = note.with_address(own.to_bytes());
        }
        if let Err(error) = self.door.send(&greeting.address, &greeting.locator, note) {
            self.lose(
                peer,
                Loss::os(
                    &format!("finding a route to it from {}", self.nic.name),
                    error,
                ),
            );
        }
    }

    fn read_note(&mut self, note: &Note, sink: &mut impl Sink) {
        let known = self.by_identity.get(&note.sender()).copied();
        let Some((peer, connection)) =
            known.and_then(|peer| Some((peer, self.connections.get_mut(peer)?)))
        else {
            match note.step() {
                Step::HELLO => self.admit(note, sink),
                Step::GOODBYE => self.remember_closed(note.sender(), note.serial()),
                _ => {}
            }
            return;
        };
        let Greeting {
            serial,
            their_serial,
            ..
        } = connection.greeting;
        let is_echo = note.answers() == serial;
        let is_current = note.serial() == their_serial;
        match (note.step(), &connection.phase) {
            (Step::REFUSED, Phase::Calling) if is_echo => {
                self.lose(
                    peer,
                    Loss::new(
                        LossKind::Refused,
                        "it has reached a limit, or takes no new peers; see its log",
                    ),
                );
            }
            (Step::GOODBYE, _) if is_echo || is_current => {
                connection.acknowledged = Some(note.received());
                self.lose(peer, Loss::exited());
            }
            (_, Phase::Ended(_)) => {}
            (Step::HELLO, Phase::Calling)
                if self.closed.contains(&(note.sender(), note.serial())) => {}
            (Step::HELLO, Phase::Calling) => self.join(peer, note),
            (Step::WELCOME, Phase::Calling) if is_echo => self.join(peer, note),
            (Step::HELLO, Phase::Answering) if is_current => self.tell(peer, Step::WELCOME),
            // Its goodbye was lost. It says hello again, and is then a stranger.
            (Step::HELLO, _) if note.serial() > their_serial => self.lose(peer, Loss::exited()),
            (Step::WELCOME | Step::THANKS, _) if is_echo && is_current => {
                connection.confirm();
                if note.step() == Step::WELCOME {
                    self.tell(peer, Step::THANKS);
                }
            }
            _ => {}
        }
    }

    fn admit(&mut self, hello: &Note, sink: &mut impl Sink) {
        let address = Address::from_bytes(hello.address())
            .ok()
            .filter(|it| it.identity().id == hello.sender());
        let Some((address, locator)) =
            address.and_then(|address| Some((address, locator_in(&address)?)))
        else {
            self.rejected += 1;
            return;
        };
        if self.closed.contains(&(hello.sender(), hello.serial())) {
            return;
        }
        match sink
            .admit(&address)
            .map(|peer| (peer, self.add(peer, &address, None)))
        {
            Some((peer, Ok(()))) => return self.join(peer, hello),
            Some((peer, Err(loss))) => sink.lost(peer, loss),
            None => {}
        }
        let refusal = self
            .note(Step::REFUSED)
            .with_serial(u64::MAX)
            .with_answers(hello.serial());
        // With no route back, the caller's own deadline ends its wait.
        let _ = self.door.send(&address, &locator, refusal);
    }

    /// Joins our queue pair to the one that a `hello` or a `welcome` describes, and answers it.
    fn join(&mut self, peer: PeerId, note: &Note) {
        let Some(connection) = self.connections.get_mut(peer) else {
            return;
        };
        connection.greeting.their_serial = note.serial();
        connection.label = Immediate::new().with_label(note.label());
        (connection.way.mtu, connection.way.reads) = (note.mtu(), note.reads());
        let (ours, theirs) = (
            &connection.messages,
            zerocopy::transmute!(note.end().to_le_bytes()),
        );
        if let Err(error) = connection
            .way
            .join(&self.nic, &ours.queue_pair, ours.end, theirs)
        {
            return self.lose(
                peer,
                Loss::os(&format!("connecting to it from {}", self.nic.name), error),
            );
        }
        connection.phase = Phase::Answering;
        if note.step() == Step::WELCOME {
            connection.confirm();
            self.tell(peer, Step::THANKS);
        } else {
            self.tell(peer, Step::WELCOME);
        }
    }

    fn remember_closed(&mut self, identity: u64, serial: u64) {
        if self.closed.len() == CLOSED_KEPT {
            self.closed.pop_front();
        }
        self.closed.push_back((identity, serial));
    }
}
