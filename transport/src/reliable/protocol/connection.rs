//! One connection, and everything that it puts on the link.

use std::time::Duration;

use tautline_hw::shared::SourceBuf;
use zerocopy::IntoBytes;

use super::packet::Packet;
use super::pool::{MAX_BODY, Pool, weight};
use super::receiver::Receiver;
use super::sender::Sender;
use super::wire::{self, Context, Head, Purpose};
use super::{MICROSECOND, NEVER, Nanos};
use crate::connection::{Hello, Manager, StateMachine, Step};
use crate::datagram::{Datagram, MIN_BODY};
use crate::{Address, Busy, Frame, PeerId};

/// How soon to try again when the link is full.
const RETRY: Nanos = 10 * MICROSECOND;
/// Nothing answers a close, so a lossy link gets this many.
const CLOSE_COPIES: usize = 5;
/// Past this weight of unacknowledged packets in all, each peer gets only its [`RESERVE`].
const OUTGOING_BUDGET: usize = 8 << 20;
/// While a link that loses nothing is full, longer frames wait with the engine.
const MAX_QUEUED: usize = 2 << 10;
/// What a peer may always have queued, so that stalled peers hold up nobody else.
pub const RESERVE: usize = 16 << 10;

/// What all connections of an endpoint share.
#[derive(Debug)]
pub struct Common {
    pub pool: Pool,
    pub manager: Manager,
    pub retransmits: u64,
}

/// The other end's side of a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Far {
    pub slot: u32,
    pub inbound_key: u64,
    outbound_key: u64,
}

pub struct Connection<D: Datagram> {
    pub path: D::Path,
    /// `None` until the engine has called or admitted the peer.
    pub peer: Option<PeerId>,
    /// The address of a caller, until the engine has admitted it.
    pub caller: Option<Box<Address>>,
    pub slot: u32,
    pub state: StateMachine,
    /// Until the connection is open, the latest claim.
    pub far: Far,
    /// When it was first seen to have failed.
    pub failed_at: Nanos,
    pub sender: Sender,
    pub receiver: Receiver,
    /// The length that stream frames are cut to.
    pub piece: usize,
    /// Whether it is in each of the connection table's lists.
    pub is_timed: bool,
    pub is_touched: bool,
    pub is_reportable: bool,
}

/// The part of a connection that addresses its packets.
struct Outlet<'a, D: Datagram> {
    link: &'a mut D,
    path: &'a D::Path,
    far: Far,
    receiver: &'a mut Receiver,
}

impl<D: Datagram> Outlet<'_, D> {
    #[inline(always)]
    fn emit(
        &mut self,
        purpose: Purpose,
        seq: u64,
        packet: &Packet,
        body: SourceBuf<'_>,
    ) -> Result<(), Busy> {
        let context = Context {
            key: self.far.outbound_key,
            seq,
            ack: self.receiver.next_seq(),
            sum: packet.sum,
        };
        let header = Head::seal(purpose, self.far.slot, packet.kind, packet.word, context);
        self.link.send(self.path, &header, body)?;
        if self.receiver.holds_nothing() {
            self.receiver.ack_at = NEVER;
        }
        Ok(())
    }
}

#[inline(always)]
pub fn sum<D: Datagram>(body: &[u8]) -> u32 {
    if D::LINK.checked {
        0
    } else {
        wire::checksum(body)
    }
}

/// Sends a hello, which stands outside any connection's numbering.
pub fn send_hello<D: Datagram>(link: &mut D, path: &D::Path, hello: &Hello) -> Result<(), Busy> {
    let context = Context {
        sum: sum::<D>(hello.as_bytes()),
        ..Context::default()
    };
    let header = Head::seal(Purpose::Hello, 0, 0, hello.epoch(), context);
    link.send(path, &header, hello.as_bytes().into())
}

impl<D: Datagram> Connection<D> {
    pub fn new(path: D::Path, max_body: usize, slot: usize, state: StateMachine) -> Self {
        let piece = max_body.min(MAX_BODY);
        Self {
            path,
            peer: None,
            caller: None,
            slot: slot as u32,
            far: Far::default(),
            failed_at: NEVER,
            sender: Sender::new(wire::first_seq(state.epoch()), piece, D::LINK),
            receiver: Receiver::new(0),
            state,
            piece,
            is_timed: false,
            is_touched: false,
            is_reportable: false,
        }
    }

    /// Notes who the other end says it is.
    pub fn pair(&mut self, hello: &Hello) {
        let (ours, theirs) = (self.state.epoch(), hello.epoch());
        self.far = Far {
            slot: u32::from_le_bytes(hello.private()) % wire::SLOTS as u32,
            inbound_key: wire::key(theirs, ours),
            outbound_key: wire::key(ours, theirs),
        };
        (self.receiver, self.failed_at) = (Receiver::new(wire::first_seq(theirs)), NEVER);
    }

    /// Whether it is open and has not failed.
    #[inline(always)]
    pub fn is_up(&self) -> bool {
        self.state.is_open() && !self.state.is_over()
    }

    /// Whether a header that the network quotes is that of a packet of this connection.
    #[cold]
    pub fn has_sent(&self, head: Head) -> bool {
        let seq = head.seq(self.sender.next_seq());
        let sum = match head.purpose() {
            Some(Purpose::Hello) => return head.word() == self.state.epoch(),
            Some(Purpose::Data | Purpose::Urgent | Purpose::Repeat) => self.sender.sum_of(seq),
            _ => Some(sum::<D>(&[])),
        };
        let (key, ack) = (self.far.outbound_key, head.ack(self.receiver.next_seq()));
        sum.is_some_and(|sum| head.is_genuine(Context { key, seq, ack, sum }))
    }

    /// Whether the engine has something to learn from it.
    #[inline(always)]
    pub fn has_report(&self) -> bool {
        self.receiver.is_ready()
            || (self.state.is_open() && self.peer.is_none())
            || self.state.has_report()
    }

    #[inline(always)]
    fn split<'a>(&'a mut self, link: &'a mut D) -> (&'a mut Sender, Outlet<'a, D>) {
        let outlet = Outlet {
            link,
            path: &self.path,
            far: self.far,
            receiver: &mut self.receiver,
        };
        (&mut self.sender, outlet)
    }

    /// Sends a frame that is one packet and has nothing to wait for, and only then keeps a copy.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        link: &mut D,
        frame: Frame<'_>,
        now: Nanos,
        pool: &mut Pool,
    ) -> bool {
        let len = frame.body.len();
        let is_plain = D::LINK.checked && frame.head.is_empty() && len <= self.piece;
        let is_ready = self.is_up() && pool.outgoing <= OUTGOING_BUDGET;
        if !(is_plain && is_ready && self.sender.can_launch(weight(len))) {
            return false;
        }
        let packet = Packet::new(frame.kind, frame.word, len, 0);
        let (sender, mut outlet) = self.split(link);
        let purpose = sender.next_purpose(D::LINK);
        if (outlet.emit(purpose, sender.next_seq(), &packet, frame.body)).is_err() {
            return false;
        }
        let packet = sender.push_sent(packet, purpose, now, D::LINK, pool);
        if !D::LINK.reliable {
            packet.keep(frame.body, pool);
        }
        true
    }

    /// Queues a frame whole, or not at all.
    #[inline(always)]
    pub fn accept(
        &mut self,
        link: &mut D,
        frame: Frame<'_>,
        now: Nanos,
        pool: &mut Pool,
    ) -> Result<(), Busy> {
        let len = frame.payload_len();
        let is_cut = frame.kind == Frame::STREAM && len > self.piece;
        let (count, longest) = if is_cut {
            (len.div_ceil(self.piece), self.piece)
        } else {
            (1, len)
        };
        let is_over_budget = pool.outgoing > OUTGOING_BUDGET && self.sender.weight() > RESERVE;
        // Such a link holds the copy that counts, so one more would only cost time.
        let is_in_line = D::LINK.reliable
            && len > MAX_QUEUED
            && self.state.is_open()
            && self.sender.has_unsent();
        if self.state.is_over()
            || is_in_line
            || is_over_budget
            || !self.sender.has_room(count, count * weight(longest))
        {
            return Err(Busy);
        }
        let (mut head, mut body) = (frame.head, frame.body);
        for _ in 0..count {
            let (first, rest) = head.split_at(head.len().min(longest));
            let piece = Frame {
                head: first,
                body: body.take(longest - first.len()),
                ..frame
            };
            (head, body) = (rest, body.skip(piece.body.len()));
            self.queue(link, piece, now, pool);
        }
        Ok(())
    }

    #[inline(always)]
    fn queue(&mut self, link: &mut D, piece: Frame<'_>, now: Nanos, pool: &mut Pool) {
        if self.send_at_once(link, piece, now, pool) {
            return;
        }
        let len = piece.payload_len();
        let mut packet = Packet::new(piece.kind, piece.word, len, 0);
        packet.long = pool.take(len);
        packet.long.extend_from_slice(piece.head);
        piece.body.append_to(&mut packet.long);
        packet.sum = sum::<D>(&packet.long);
        self.sender.push(packet, pool);
    }

    /// Sends whatever is due, and returns when more will be.
    #[inline(always)]
    pub fn service(&mut self, link: &mut D, now: Nanos, common: &mut Common) -> Nanos {
        if self.state.is_over() {
            return NEVER;
        }
        let outcome = if self.state.is_open() {
            self.exchange(link, now, common)
        } else {
            self.greet(link, now, &common.manager)
        };
        outcome.unwrap_or(now + RETRY)
    }

    #[inline(always)]
    fn exchange(&mut self, link: &mut D, now: Nanos, common: &mut Common) -> Result<Nanos, Busy> {
        let (sender, mut outlet) = self.split(link);
        let mut emit = |purpose, seq, packet: &Packet| {
            outlet.emit(purpose, seq, packet, packet.body().into())?;
            common.retransmits += u64::from(purpose == Purpose::Repeat);
            Ok(())
        };
        let deadline = |sender: &Sender| {
            if D::LINK.reliable {
                NEVER
            } else {
                sender.deadline()
            }
        };
        sender.transmit(now, D::LINK, &mut emit)?;
        if deadline(sender) <= now {
            let should_ask = sender.expire(now, &mut emit)?;
            sender.transmit(now, D::LINK, &mut emit)?;
            if should_ask {
                self.state.probe();
            }
        }
        if self.state.owes_hello() {
            self.greet(link, now, &common.manager)?;
        }
        if self.receiver.ack_at <= now {
            self.acknowledge(link, Purpose::Ack)?;
        }
        Ok(deadline(&self.sender).min(self.receiver.ack_at))
    }

    /// Sends the hello that is due, and returns when the next will be.
    #[cold]
    fn greet(&mut self, link: &mut D, now: Nanos, manager: &Manager) -> Result<Nanos, Busy> {
        let next = self
            .state
            .transmit(manager, Duration::from_nanos(now), |hello| {
                // An acknowledgement confirms as well, and says more.
                if hello.step() == Some(Step::Confirm) {
                    self.receiver.ack_at = now;
                    return Ok(());
                }
                send_hello(
                    link,
                    &self.path,
                    &hello.with_private(self.slot.to_le_bytes()),
                )
            })?;
        Ok(next.map_or(NEVER, |at| at.as_nanos() as Nanos))
    }

    fn acknowledge(&mut self, link: &mut D, purpose: Purpose) -> Result<(), Busy> {
        let mut bits = [0; MIN_BODY];
        let held = self.receiver.describe(&mut bits);
        let word = self.receiver.saw_repeat.into();
        let packet = Packet::new(0, word, 0, sum::<D>(held));
        let (sender, mut outlet) = self.split(link);
        outlet.emit(purpose, sender.next_seq(), &packet, held.into())?;
        (self.receiver.ack_at, self.receiver.saw_repeat) = (NEVER, false);
        Ok(())
    }

    /// Tells the peer, with a last acknowledgement, and gives everything back. If the peer does
    /// not hear, its next probe is denied.
    #[cold]
    pub fn close(mut self, link: &mut D, common: &mut Common) {
        let (hello, pool) = (common.manager.close(&self.state), &mut common.pool);
        if !self.state.is_over() {
            for _ in 0..if D::LINK.reliable { 1 } else { CLOSE_COPIES } {
                let _ = match self.state.is_open() {
                    true => self.acknowledge(link, Purpose::Close),
                    false => send_hello(link, &self.path, &hello),
                };
                // One at a time, or segmentation offload would have them share a fate.
                link.flush();
            }
        }
        pool.outgoing -= self.sender.weight();
        pool.incoming -= self.receiver.weight();
        // They may have been kept for this peer's traffic alone.
        pool.shrink();
        link.forget(self.path);
    }
}
