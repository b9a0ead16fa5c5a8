//! Everything about one peer: both directions, and the signals between them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use tautline_hw::ring::spsc;
use tautline_transport::connection::{Manager, Outcome, StateMachine};
use tautline_transport::os::Socket;
use tautline_transport::{Arm, Frame, Loss, OneSided, PeerId, Received, RemoteKey, Sink, Started};

use super::free_list::FreeList;
use super::handshake::{self, Arrival, Heard, Introduction};
use super::inbound::{Inbound, Interruption};
use super::outbound::Outbound;
use super::reach::Reach;
use super::reply_slot::ReplySlot;
use super::segment::{Cursor, Segment};
use super::spec::PrivateData;
use super::spec::limits::MAX_PEERS;

/// How soon to look again when no peer's wake-up can announce what we wait for.
const RETRY: Duration = Duration::from_millis(1);
/// A longer payload takes so long to read that the peer has the reply slot back before the answer.
const MAX_PASSED: usize = 2048;
/// Wake-ups read in one go, so that a peer cannot keep us reading them.
const MAX_WAKE_UPS: usize = 512;

/// At most one frame, which is waited for when it is asked for. The compiler does not always inline
/// the standard library's adapters.
struct Awaited<F>(Option<F>);

impl<'a, F: FnOnce() -> Option<Received<'a>>> Awaited<F> {
    #[inline(always)]
    fn new(wait: F) -> Self {
        Self(Some(wait))
    }
}

impl<'a, F: FnOnce() -> Option<Received<'a>>> Iterator for Awaited<F> {
    type Item = Received<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Received<'a>> {
        self.0.take()?()
    }

    #[inline(always)]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (0, Some(1))
    }
}

/// The peer's half, known once its hello has come.
#[derive(Debug)]
pub(super) struct Far {
    pub inbound: Inbound,
    /// Our place in its tables.
    peer_index: usize,
    sleeps: bool,
    pub reach: Reach,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub outbound: Outbound,
    pub far: Option<Far>,
    /// The reply slot, if it is ours to provide, until `far` has it.
    reply_slot: Option<ReplySlot>,
    /// Its place in our tables.
    pub peer_index: usize,
    unflushed: bool,
    consumed_at_review: u64,
    /// The first carries our signals. If both sides connected at once, there is a second until each has the
    /// other's hello.
    pub sockets: Vec<Socket>,
    /// Whether the peer is in another network namespace.
    pub is_elsewhere: bool,
    /// Whether our hello is out. If calls cross, it is the only one, and the segments say the rest.
    pub has_sent_hello: bool,
    /// Later connections from the same peer, which wait for this one to end.
    pub successors: Vec<Arrival>,
    pub state: StateMachine,
}

impl Connection {
    pub fn new(
        own: &Segment,
        peer_index: usize,
        reply_slot: Option<ReplySlot>,
        state: StateMachine,
    ) -> Self {
        spsc::report_consumed(own.consumed(peer_index), 0);
        own.partner(peer_index).store(0, Relaxed);
        own.set_cold(peer_index, true);
        Self {
            outbound: Outbound::new(own, peer_index),
            far: None,
            reply_slot,
            peer_index,
            unflushed: false,
            consumed_at_review: 0,
            sockets: Vec::new(),
            is_elsewhere: false,
            has_sent_hello: false,
            successors: Vec::new(),
            state,
        }
    }

    #[cold]
    pub fn end(&mut self, loss: Loss) {
        self.state.fail(loss);
    }

    /// Maps the peer's segment.
    pub fn meet(&mut self, Introduction { hello, files, pid }: Introduction) {
        let private: PrivateData = hello.private();
        let peer_index = usize::from(private.peer_index());
        let cursor = Cursor::start_of_fifo(peer_index).filter(|_| peer_index < MAX_PEERS);
        let Some((cursor, [file, heap])) = cursor.zip(files) else {
            return self.end(Loss::misbehaved("a bad hello"));
        };
        let reply_slot = self
            .reply_slot
            .take()
            .map_or_else(|| ReplySlot::guest(&file, peer_index), Ok);
        match reply_slot.and_then(|reply_slot| {
            Ok((
                Segment::of_peer(&file)?,
                reply_slot,
                Reach::new(&heap, pid)?,
            ))
        }) {
            Ok((theirs, reply_slot, reach)) => {
                self.far = Some(Far {
                    inbound: Inbound {
                        theirs,
                        reply_slot,
                        cursor,
                        consumed: 0,
                        timing: Default::default(),
                        private_blocks: Default::default(),
                    },
                    peer_index,
                    sleeps: private.sleeps(),
                    reach,
                });
            }
            Err(error) => self.end(Loss::os("mapping its memory", error)),
        }
    }

    /// Reads the answer to our hello, wake-ups, and the end of the connection.
    pub fn read_sockets(&mut self, manager: &Manager) {
        if self.far.is_none() && !self.state.is_over() {
            let Some(socket) = self.sockets.first() else {
                return;
            };
            match handshake::hear(socket) {
                Heard::Nothing | Heard::WakeUp => return,
                Heard::Hello(introduction) => {
                    match self.state.receive(manager, &introduction.hello) {
                        Outcome::Paired => self.meet(introduction),
                        _ => self.end(Loss::misbehaved("a bad hello")),
                    }
                }
                Heard::Short(errno) => self.end(Loss::os("receiving its memory file", errno)),
                Heard::Closed => self.end(Loss::exited()),
                Heard::Garbage => self.end(Loss::misbehaved("a bad hello")),
            }
        }
        let mut is_closed = self
            .sockets
            .first()
            .is_some_and(|socket| drain_wake_ups(socket).is_err());
        match self.sockets.get(1).map(drain_wake_ups) {
            Some(Ok(Some(echo))) if echo == self.state.epoch() => self.sockets.truncate(1),
            Some(Ok(Some(_)) | Err(_)) => is_closed = true,
            Some(Ok(None)) | None => {}
        }
        if is_closed {
            self.end(Loss::exited());
        }
    }

    /// Gives up our call in favour of the peer's, which has crossed it. Our hello outlasts its socket, and is
    /// followed by the epoch that we were paired with, since that may be of a connection which has ended.
    pub fn yield_call(&mut self) {
        let echo = self.state.peer_epoch().unwrap_or(0).to_le_bytes();
        if self.sockets.len() > 1 && self.sockets[0].send(&echo) == Ok(echo.len()) {
            self.sockets.remove(0);
        }
    }

    /// Publishes a frame if the room already secured is enough.
    #[inline(always)]
    pub fn push(&mut self, own: &Segment, frame: Frame<'_>) -> bool {
        match &mut self.far {
            Some(Far { inbound, .. })
                if inbound.reply_slot.is_writable() && frame.payload_len() <= MAX_PASSED =>
            {
                self.outbound.pass(own, &mut inbound.reply_slot, frame)
            }
            _ => self.outbound.push(own, frame),
        }
    }

    #[inline(always)]
    pub fn sent(
        &mut self,
        peer: PeerId,
        more: bool,
        unflushed: &mut Vec<PeerId>,
        manager: &Manager,
    ) {
        if !more {
            self.notify(manager);
        } else if !self.unflushed {
            self.unflushed = true;
            unflushed.push(peer);
        }
    }

    #[inline]
    pub fn flush(&mut self, manager: &Manager) {
        self.unflushed = false;
        self.notify(manager);
    }

    /// Makes sure that the peer will notice what has been published.
    #[inline(always)]
    fn notify(&mut self, manager: &Manager) {
        let Some(far) = &self.far else {
            return self.notify_stranger(manager);
        };
        if far.inbound.theirs.is_cold(far.peer_index) {
            far.inbound.theirs.ring(far.peer_index);
        }
        let asleep = &*far.inbound.theirs.asleep;
        if (far.sleeps || asleep.load(Relaxed) != 0) && spsc::must_wake(asleep) {
            self.wake();
        }
    }

    /// Until its hello comes, we cannot see whether the peer sleeps.
    #[cold]
    fn notify_stranger(&mut self, manager: &Manager) {
        if self.has_sent_hello {
            self.wake();
            self.read_sockets(manager);
        }
    }

    #[cold]
    fn wake(&self) {
        if let Some(socket) = self.sockets.first().filter(|_| self.has_sent_hello) {
            // A full socket holds a wake-up already, and a broken one is noticed by reading it.
            let _ = socket.send(&[0]);
        }
    }

    /// Delivers the next frame, and any that follow if the sink wants more. It looks again for as
    /// long as `may_wait` allows.
    #[inline(always)]
    pub fn read_next(
        &mut self,
        peer: PeerId,
        own: &Segment,
        mut may_wait: impl FnMut() -> bool,
        sink: &mut impl Sink,
    ) {
        let Some(Far { inbound, .. }) = &mut self.far else {
            return;
        };
        let (mut found, progress) = (None, own.consumed(self.peer_index));
        let (reader, writer, source) = (&mut *inbound, &mut self.outbound, &mut found);
        let next = Awaited::new(
            #[inline(always)]
            move || {
                reader.reply_slot.give_time();
                let (entry, is_reply_slot) = loop {
                    if let Some(found) = reader.look() {
                        break found;
                    }
                    reader.reply_slot.found_nothing();
                    writer.prepare(own);
                    if !may_wait() {
                        return None;
                    }
                    std::hint::spin_loop();
                };
                *source = Some(is_reply_slot);
                writer.expect_answer(own, entry, is_reply_slot || reader.reply_slot.is_held());
                let reader: &Inbound = reader;
                // Stream frames are timed as they are delivered.
                (reader.frame(entry, is_reply_slot)).filter(|frame| frame.kind != Frame::STREAM)
            },
        );
        let is_taken = sink.frames(peer, next) > 0;
        let Some(is_reply_slot) = found else {
            return;
        };
        if is_taken {
            inbound.consume(is_reply_slot, progress);
        }
        if !(is_taken && sink.stops_polling()) {
            std::hint::cold_path();
            if let Err(why) = inbound.deliver(peer, progress, sink) {
                self.interrupted(why);
            }
        }
    }

    #[inline(always)]
    pub fn give_time(&mut self) {
        if let Some(far) = &mut self.far {
            far.inbound.reply_slot.give_time();
        }
    }

    #[inline(always)]
    pub fn drain(&mut self, peer: PeerId, own: &Segment, sink: &mut impl Sink) -> bool {
        let Some(Far { inbound, .. }) = &mut self.far else {
            return false;
        };
        let Some((entry, has_reply_slot)) = inbound.arrival() else {
            inbound.reply_slot.found_nothing();
            self.outbound.prepare(own);
            return false;
        };
        self.outbound.expect_answer(own, entry, has_reply_slot);
        if let Err(why) = inbound.deliver(peer, own.consumed(self.peer_index), sink) {
            self.interrupted(why);
        }
        true
    }

    #[cold]
    fn interrupted(&mut self, why: Interruption) {
        match why {
            Interruption::WakeAsked => self.wake(),
            Interruption::Garbage => {
                self.far = None;
                self.end(Loss::misbehaved("garbage in its ring"));
            }
        }
    }

    /// Says whose slots we count. It must precede the first `drain`, whose report publishes it.
    pub fn name_partner(&self, own: &Segment) {
        if let Some(far) = &self.far
            && far.inbound.consumed == 0
        {
            own.partner(self.peer_index)
                .store(self.state.peer_epoch().unwrap_or(0), Relaxed);
        }
    }

    #[inline(always)]
    pub fn has_arrivals(&self) -> bool {
        self.far
            .as_ref()
            .is_some_and(|far| far.inbound.arrival().is_some())
    }

    pub fn read_since_last_asked(&mut self) -> bool {
        let consumed = self.far.as_ref().map_or(0, |far| far.inbound.consumed);
        std::mem::replace(&mut self.consumed_at_review, consumed) != consumed
    }

    fn consumed_by_peer(&self) -> Option<u64> {
        let far = self.far.as_ref()?;
        let consumed = spsc::consumed(far.inbound.theirs.consumed(far.peer_index));
        // If its call crossed our redial, it is reading our last connection, and will soon end.
        let partner = far.inbound.theirs.partner(far.peer_index).load(Relaxed);
        let is_earlier = (1..1 << 32).contains(&self.state.epoch().wrapping_sub(partner));
        (partner != 0 && !is_earlier).then_some(consumed)
    }

    /// Frames in our memory outlast us, so they are safe if the peer has read them or still can.
    pub fn is_flushed(&self) -> bool {
        let is_read = self.consumed_by_peer().unwrap_or(0) >= self.outbound.end_of_frames();
        let has_left = || self.sockets.first().is_some_and(Socket::has_hung_up);
        is_read || !(self.state.is_over() || has_left())
    }

    pub fn reclaim(&mut self, free_list: &mut FreeList) {
        let (Some(consumed), Some(far)) = (self.consumed_by_peer(), &mut self.far) else {
            return;
        };
        far.inbound.reply_slot.agree();
        if !self.outbound.reclaim(consumed, free_list) {
            self.end(Loss::misbehaved("an impossible count of slots read"));
        }
    }

    /// Whether so many bytes are likely to find blocks without a wait.
    pub fn takes_stream(&mut self, len: usize, free_list: &mut FreeList) -> bool {
        len <= self.outbound.spare_bytes(free_list) || {
            self.reclaim(free_list);
            len <= self.outbound.spare_bytes(free_list)
        }
    }

    pub fn make_room(&mut self, len: usize, own: &Segment, free_list: &mut FreeList) {
        self.reclaim(free_list);
        self.outbound.provide(len, own, free_list);
    }

    pub fn give_up_idle_fifo(
        &mut self,
        own: &Segment,
        free_list: &mut FreeList,
        manager: &Manager,
    ) {
        self.reclaim(free_list);
        if self.outbound.leave_idle_fifo(own) {
            self.notify(manager);
        }
    }

    /// Follows the announcement of sleep.
    pub fn arm(&mut self, own: &Segment, free_list: &FreeList, manager: &Manager) -> Arm {
        if self.state.is_over() || self.has_arrivals() {
            return Arm::Ready;
        }
        if !self.has_sent_hello {
            return Arm::Sleep(Some(RETRY));
        }
        // The flag can be cleared, since a sender that still lacks room sets it again.
        if !std::mem::take(&mut self.outbound.blocked) {
            return Arm::Sleep(None);
        }
        if self
            .consumed_by_peer()
            .is_some_and(|count| self.outbound.is_news(count))
        {
            return Arm::Ready;
        }
        if self.outbound.awaits_reader() && self.outbound.ask_for_wake(own) {
            self.notify(manager);
        }
        // Blocks that other peers hold come back unannounced.
        let unannounced = free_list.is_low() || !self.outbound.awaits_reader();
        Arm::Sleep(unannounced.then_some(RETRY))
    }

    pub fn may_read_directly(&self) -> bool {
        self.far
            .as_ref()
            .is_none_or(|far| far.reach.may_read_directly())
    }

    #[inline(always)]
    pub fn one_sided(
        &mut self,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
    ) -> Started {
        match &mut self.far {
            Some(far) => far.reach.perform(
                &far.inbound.theirs,
                &mut far.inbound.timing,
                remote,
                offset,
                operation,
            ),
            None => Started::Refused,
        }
    }
}

/// Fails once the peer has closed the socket. It stops at the epoch that [`Connection::yield_call`] sends.
pub(super) fn drain_wake_ups(socket: &Socket) -> Result<Option<u64>, Errno> {
    let mut message = [0; 8];
    for _ in 0..MAX_WAKE_UPS {
        match socket.receive(&mut message)? {
            0 => break,
            8 => return Ok(Some(u64::from_le_bytes(message))),
            _ => {}
        }
    }
    Ok(None)
}
