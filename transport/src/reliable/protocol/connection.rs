//! One connection, and everything that it puts on the link.
//!
//! The caller sends a hello, the other end answers with a probe, and the caller's first
//! acknowledgement completes the exchange. Each end opens only when it sees its own fresh nonce
//! used, so a replayed hello admits nobody. Two ends that call at once get one connection.

use tautline_hw::shared::Payload;
use zerocopy::IntoBytes;

use super::congestion::RoundTrip;
use super::packet::Packet;
use super::pool::{MAX_BODY, Pool, weight};
use super::receiver::Receiver;
use super::sender::Sender;
use super::wire::{self, Context, Greeting, Head, Purpose, Reason};
use super::{MICROSECOND, NEVER, Nanos};
use crate::datagram::{Datagram, MIN_BODY};
use crate::{Address, Busy, Frame, Loss, PeerId};

/// How soon to try again when the link is full.
const RETRY: Nanos = 10 * MICROSECOND;
/// Nothing answers a close, so a lossy link gets this many.
const CLOSE_COPIES: usize = 5;
/// Past this weight of unacknowledged packets in all, each peer gets only its [`RESERVE`].
const OUTGOING_BUDGET: usize = 8 << 20;
/// What a peer may always have queued, so that stalled peers hold up nobody else.
pub const RESERVE: usize = 16 << 10;

/// What all connections of an endpoint share.
#[derive(Debug, Default)]
pub struct Common {
    pub pool: Pool,
    pub id: u64,
    /// This endpoint's address, known from its first call on.
    pub address: Option<Address>,
    pub retransmits: u64,
}

/// The other end's side of a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Far {
    pub nonce: u64,
    pub slot: u32,
    pub inbound_key: u64,
    outbound_key: u64,
}

/// What is kept until the connection is open and the engine knows the peer.
#[derive(Debug)]
pub struct Introduction {
    pub address: Address,
    pub hello_at: Nanos,
    hellos: u8,
}

#[derive(Debug)]
pub struct Ending {
    /// `None` once the engine has been told.
    pub loss: Option<Loss>,
    pub since: Nanos,
}

pub struct Connection<D: Datagram> {
    pub path: D::Path,
    /// `None` until the engine has called or admitted the peer.
    pub peer: Option<PeerId>,
    pub peer_id: u64,
    pub slot: u32,
    pub nonce: u64,
    /// Until the connection is open, the latest claim. A nonce of 0 means none.
    pub far: Far,
    pub is_open: bool,
    pub introduction: Option<Box<Introduction>>,
    pub ending: Option<Box<Ending>>,
    pub sender: Sender,
    pub receiver: Receiver,
    /// The length that stream frames are cut to.
    pub piece: usize,
    pub owes_probe: bool,
    /// Whether a genuine packet has come since the last round of upkeep.
    pub was_heard: bool,
    pub quiet_since: Nanos,
    /// Whether it is in each of the switchboard's lists.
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
        body: Payload<'_>,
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

/// Sends a packet that stands outside any connection's numbering.
pub fn send_greeting<D: Datagram>(
    link: &mut D,
    path: &D::Path,
    (purpose, reason): (Purpose, Reason),
    (nonce, to_slot): (u64, u32),
    body: &[u8],
) -> Result<(), Busy> {
    let context = Context {
        sum: sum::<D>(body),
        ..Context::default()
    };
    let header = Head::seal(purpose, to_slot, reason as u8, nonce, context);
    link.send(path, &header, body.into())
}

impl<D: Datagram> Connection<D> {
    pub fn new(path: D::Path, max_body: usize, address: &Address, slot: usize, nonce: u64) -> Self {
        let piece = max_body.min(MAX_BODY);
        Self {
            path,
            peer: None,
            peer_id: address.identity().id,
            slot: slot as u32,
            nonce,
            far: Far::default(),
            is_open: false,
            introduction: Some(Box::new(Introduction {
                address: *address,
                hello_at: NEVER,
                hellos: 0,
            })),
            ending: None,
            sender: Sender::new(wire::first_seq(nonce), piece, D::LINK),
            receiver: Receiver::new(0),
            piece,
            owes_probe: false,
            was_heard: true,
            quiet_since: 0,
            is_timed: false,
            is_touched: false,
            is_reportable: false,
        }
    }

    /// Notes who the other end says it is.
    pub fn pair(&mut self, nonce: u64, slot: u32) {
        self.far = Far {
            nonce,
            slot: slot % wire::SLOTS as u32,
            inbound_key: wire::key(nonce, self.nonce),
            outbound_key: wire::key(self.nonce, nonce),
        };
        self.receiver = Receiver::new(wire::first_seq(nonce));
    }

    #[cold]
    pub fn open(&mut self) {
        self.is_open = true;
        if self.peer.is_some() {
            self.introduction = None;
        }
    }

    /// Stops sending. What has arrived is still delivered.
    #[cold]
    pub fn end(&mut self, loss: Loss, now: Nanos) {
        let (loss, since) = (Some(loss), now);
        self.ending
            .get_or_insert_with(|| Box::new(Ending { loss, since }));
    }

    /// Whether a header that the network quotes is that of a packet of this connection.
    #[cold]
    pub fn has_sent(&self, head: Head) -> bool {
        let seq = head.seq(self.sender.next_seq());
        let sum = match head.purpose() {
            Some(Purpose::Hello | Purpose::Probe) => return head.word() == self.nonce,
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
            || (self.is_open && self.peer.is_none())
            || self.ending.as_ref().is_some_and(|end| end.loss.is_some())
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
        let is_ready = self.is_open && self.ending.is_none() && pool.outgoing <= OUTGOING_BUDGET;
        if !(is_plain && is_ready && self.sender.can_launch(weight(len))) {
            return false;
        }
        let packet = Packet::new(frame.kind, frame.word, len, 0);
        let (sender, mut outlet) = self.split(link);
        let purpose = sender.next_purpose();
        if (outlet.emit(purpose, sender.next_seq(), &packet, frame.body)).is_err() {
            return false;
        }
        let packet = sender.push_sent(packet, purpose, now, pool);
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
        if self.ending.is_some()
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
        if self.ending.is_some() {
            return NEVER;
        }
        let outcome = if self.is_open {
            self.exchange(link, now, common)
        } else {
            self.introduce(link, now, common)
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
        sender.transmit(now, &mut emit)?;
        if deadline(sender) <= now {
            let should_ask = sender.expire(now, &mut emit)?;
            sender.transmit(now, &mut emit)?;
            self.owes_probe |= should_ask;
        }
        if self.owes_probe {
            self.probe(link, common)?;
        }
        if self.receiver.ack_at <= now {
            self.acknowledge(link, Purpose::Ack, Reason::Gone)?;
        }
        Ok(deadline(&self.sender).min(self.receiver.ack_at))
    }

    #[cold]
    fn introduce(&mut self, link: &mut D, now: Nanos, common: &Common) -> Result<Nanos, Busy> {
        if self.owes_probe && self.far.nonce != 0 {
            self.probe(link, common)?;
        }
        let mut greeting = self.greeting(common);
        let (Some(introduction), Some(own)) = (&mut self.introduction, common.address) else {
            return Ok(NEVER);
        };
        if introduction.hello_at <= now {
            greeting.proof = introduction.address.identity().secret.into();
            let body = [greeting.as_bytes(), &own.to_bytes()].concat();
            let what = (Purpose::Hello, Reason::Gone);
            send_greeting(link, &self.path, what, (self.nonce, 0), &body)?;
            let dice = wire::mix(self.nonce, now);
            introduction.hello_at = now + RoundTrip::UNKNOWN.backed_off(introduction.hellos, dice);
            introduction.hellos = introduction.hellos.saturating_add(1);
        }
        Ok(introduction.hello_at)
    }

    fn greeting(&self, common: &Common) -> Greeting {
        Greeting {
            from: common.id.into(),
            to: self.peer_id.into(),
            proof: self.far.nonce.into(),
            slot: self.slot.into(),
        }
    }

    #[cold]
    fn probe(&mut self, link: &mut D, common: &Common) -> Result<(), Busy> {
        let (what, ends) = ((Purpose::Probe, Reason::Gone), (self.nonce, self.far.slot));
        send_greeting(
            link,
            &self.path,
            what,
            ends,
            self.greeting(common).as_bytes(),
        )?;
        self.owes_probe = false;
        Ok(())
    }

    fn acknowledge(&mut self, link: &mut D, purpose: Purpose, reason: Reason) -> Result<(), Busy> {
        let mut bits = [0; MIN_BODY];
        let held = self.receiver.describe(&mut bits);
        let word = self.receiver.saw_repeat.into();
        let packet = Packet::new(reason as u8, word, 0, sum::<D>(held));
        let (sender, mut outlet) = self.split(link);
        outlet.emit(purpose, sender.next_seq(), &packet, held.into())?;
        (self.receiver.ack_at, self.receiver.saw_repeat) = (NEVER, false);
        Ok(())
    }

    /// Tells the peer, with a last acknowledgement, and gives everything back. If the peer does
    /// not hear, its next probe is denied.
    #[cold]
    pub fn close(mut self, link: &mut D, reason: Reason, pool: &mut Pool) {
        if self.far.nonce != 0 && self.ending.is_none() {
            for _ in 0..if D::LINK.reliable { 1 } else { CLOSE_COPIES } {
                let _ = self.acknowledge(link, Purpose::Close, reason);
                // One at a time, or segmentation offload would have them share a fate.
                link.flush();
            }
        }
        pool.outgoing -= self.sender.weight();
        pool.incoming -= self.receiver.weight();
        link.forget(self.path);
    }
}
