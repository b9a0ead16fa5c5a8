//! Everything about one peer: both directions, and the signals between them.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use tautline_hw::ring::spsc;
use tautline_transport::connection::{Manager, Outcome, StateMachine};
use tautline_transport::os::Socket;
use tautline_transport::{Arm, Frame, Loss, OneSided, PeerId, Received, Remote, Sink, Started};

use super::baton::Baton;
use super::handshake::{self, Arrival, Heard, Introduction};
use super::inbound::{Inbound, Interruption};
use super::outbound::Outbound;
use super::reach::Reach;
use super::segment::{Cursor, Segment};
use super::spec::PrivateData;
use super::spec::limits::MAX_PEERS;
use super::stock::Stock;

/// How soon to look again when no peer's wake-up can announce what we wait for.
const RETRY: Duration = Duration::from_millis(1);
/// A longer payload takes so long to read that the peer has the baton back before the answer.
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
    seat: usize,
    sleeps: bool,
    pub reach: Reach,
}

#[derive(Debug)]
pub(super) struct Link {
    pub outbound: Outbound,
    pub far: Option<Far>,
    /// The baton, if it is ours to provide, until `far` has it.
    baton: Option<Baton>,
    /// Its place in our tables.
    pub seat: usize,
    unflushed: bool,
    consumed_at_review: u64,
    /// The first carries our signals. There are two if both sides connected at once.
    pub sockets: Vec<Socket>,
    /// Reports the peer's exit even if a child of it holds the sockets open.
    pub process: Option<OwnedFd>,
    /// Whether our hello is out. If calls cross, it is the only one, and the segments say the rest.
    pub has_greeted: bool,
    /// Later connections from the same peer, which wait for this one to end.
    pub successors: Vec<Arrival>,
    pub state: StateMachine,
}

impl Link {
    pub fn new(own: &Segment, seat: usize, baton: Option<Baton>, state: StateMachine) -> Self {
        spsc::report_consumed(own.consumed(seat), 0);
        own.partner(seat).store(0, Relaxed);
        own.set_cold(seat, true);
        Self {
            outbound: Outbound::new(own, seat),
            far: None,
            baton,
            seat,
            unflushed: false,
            consumed_at_review: 0,
            sockets: Vec::new(),
            process: None,
            has_greeted: false,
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
        let seat = usize::from(private.seat());
        let cursor = Cursor::start_of_lane(seat).filter(|_| seat < MAX_PEERS);
        let Some((cursor, [file, heap])) = cursor.zip(files) else {
            return self.end(Loss::misbehaved("a bad hello"));
        };
        let baton = self
            .baton
            .take()
            .map_or_else(|| Baton::guest(&file, seat), Ok);
        match baton.and_then(|baton| Ok((Segment::of_peer(&file)?, baton))) {
            Ok((theirs, baton)) => {
                self.far = Some(Far {
                    inbound: Inbound {
                        theirs,
                        baton,
                        cursor,
                        consumed: 0,
                        timing: Default::default(),
                    },
                    seat,
                    sleeps: private.sleeps(),
                    reach: Reach::new(heap, pid),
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
                Heard::Nothing => return,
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
        if self
            .sockets
            .iter()
            .any(|socket| drain_wake_ups(socket).is_err())
        {
            self.end(Loss::exited());
        }
    }

    /// Publishes a frame if the room already secured is enough.
    #[inline(always)]
    pub fn push(&mut self, own: &Segment, frame: Frame<'_>) -> bool {
        match &mut self.far {
            Some(Far { inbound, .. })
                if inbound.baton.is_writable() && frame.payload_len() <= MAX_PASSED =>
            {
                self.outbound.pass(own, &mut inbound.baton, frame)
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
        if far.inbound.theirs.is_cold(far.seat) {
            far.inbound.theirs.ring(far.seat);
        }
        if far.sleeps && spsc::must_wake(&*far.inbound.theirs.asleep) {
            self.wake();
        }
    }

    /// Until its hello comes, we cannot see whether the peer sleeps.
    #[cold]
    fn notify_stranger(&mut self, manager: &Manager) {
        if self.has_greeted {
            self.wake();
            self.read_sockets(manager);
        }
    }

    #[cold]
    fn wake(&self) {
        if let Some(socket) = self.sockets.first().filter(|_| self.has_greeted) {
            // A full socket holds a wake-up already, and a broken one is noticed by reading it.
            let _ = socket.send(&[0]);
        }
    }

    /// Delivers the next frame, and any that follow if the sink wants more. It looks again for as long
    /// as `may_wait` allows.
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
        let (mut found, progress) = (None, own.consumed(self.seat));
        let (reader, writer, source) = (&mut *inbound, &mut self.outbound, &mut found);
        let next = Awaited::new(
            #[inline(always)]
            move || {
                reader.baton.give_time();
                let (entry, is_baton) = loop {
                    if let Some(found) = reader.look() {
                        break found;
                    }
                    reader.baton.found_nothing();
                    writer.prepare(own);
                    if !may_wait() {
                        return None;
                    }
                    std::hint::spin_loop();
                };
                *source = Some(is_baton);
                writer.expect_answer(own, entry, is_baton || reader.baton.is_held());
                let reader: &Inbound = reader;
                reader.frame(entry, is_baton)
            },
        );
        let is_taken = sink.frames(peer, next) > 0;
        let Some(is_baton) = found else {
            return;
        };
        if is_taken {
            inbound.consume(is_baton, progress);
        }
        if !(is_taken && sink.is_sated()) {
            std::hint::cold_path();
            if let Err(why) = inbound.deliver(peer, progress, sink) {
                self.interrupted(why);
            }
        }
    }

    #[inline(always)]
    pub fn give_time(&mut self) {
        if let Some(far) = &mut self.far {
            far.inbound.baton.give_time();
        }
    }

    #[inline(always)]
    pub fn drain(&mut self, peer: PeerId, own: &Segment, sink: &mut impl Sink) -> bool {
        let Some(Far { inbound, .. }) = &mut self.far else {
            return false;
        };
        let Some((entry, has_baton)) = inbound.arrival() else {
            inbound.baton.found_nothing();
            self.outbound.prepare(own);
            return false;
        };
        self.outbound.expect_answer(own, entry, has_baton);
        if let Err(why) = inbound.deliver(peer, own.consumed(self.seat), sink) {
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
            own.partner(self.seat)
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
        let consumed = spsc::consumed(far.inbound.theirs.consumed(far.seat));
        // If its call crossed our redial, it is reading our last connection, and will soon end.
        let partner = far.inbound.theirs.partner(far.seat).load(Relaxed);
        let is_earlier = (1..1 << 32).contains(&self.state.epoch().wrapping_sub(partner));
        (partner != 0 && !is_earlier).then_some(consumed)
    }

    pub fn reclaim(&mut self, stock: &mut Stock) {
        let (Some(consumed), Some(far)) = (self.consumed_by_peer(), &mut self.far) else {
            return;
        };
        far.inbound.baton.agree();
        if !self.outbound.reclaim(consumed, stock) {
            self.end(Loss::misbehaved("an impossible count of slots read"));
        }
    }

    pub fn make_room(&mut self, len: usize, own: &Segment, stock: &mut Stock) {
        self.reclaim(stock);
        self.outbound.provide(len, own, stock);
    }

    pub fn give_up_idle_lane(&mut self, own: &Segment, stock: &mut Stock, manager: &Manager) {
        self.reclaim(stock);
        if self.outbound.leave_idle_lane(own) {
            self.notify(manager);
        }
    }

    /// Follows the announcement of sleep.
    pub fn arm(&mut self, own: &Segment, stock: &Stock, manager: &Manager) -> Arm {
        if self.state.is_over() || self.has_arrivals() {
            return Arm::Ready;
        }
        if !self.has_greeted {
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
        let unannounced = stock.is_low() || !self.outbound.awaits_reader();
        Arm::Sleep(unannounced.then_some(RETRY))
    }

    pub fn may_read_directly(&self) -> bool {
        self.far
            .as_ref()
            .is_none_or(|far| far.reach.may_read_directly())
    }

    #[inline]
    pub fn one_sided(&mut self, remote: Remote, offset: u64, operation: OneSided<'_>) -> Started {
        match &mut self.far {
            Some(far) => far.reach.perform(
                &far.inbound.theirs,
                &mut far.inbound.timing.chooser,
                remote,
                offset,
                operation,
            ),
            None => Started::Refused,
        }
    }
}

/// Fails once the peer has closed the socket.
pub(super) fn drain_wake_ups(socket: &Socket) -> Result<(), Errno> {
    for _ in 0..MAX_WAKE_UPS {
        if socket.receive(&mut [0])? == 0 {
            break;
        }
    }
    Ok(())
}
