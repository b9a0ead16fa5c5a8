//! The sending half of a connection: what is unacknowledged, what is lost, and what may go next.

use super::congestion::{RoundTrip, Window};
use super::packet::{Cause, Fate, Packet, Packets};
use super::pool::{Pool, weight};
use super::wire::{Purpose, mix};
use super::{NEVER, Nanos, WINDOW, WINDOW_BYTES};
use crate::{Busy, Link};

/// A packet is lost once this many later ones have arrived. It grows on a path that reorders.
const FIRST_TOLERANCE: u8 = 3;
const MAX_TOLERANCE: u8 = 96;
/// An acknowledgement is asked for at least this often, in packets.
const MAX_UNASKED: u32 = 64;

/// The window of a link that loses nothing, in packets. Long ones fill [`WINDOW_BYTES`] sooner.
const LOSSLESS_WINDOW: u32 = WINDOW as u32 / 2;

/// What one acknowledgement said that was new.
#[derive(Default)]
struct News {
    count: u32,
    /// The stamp and the time of the latest transmission among them.
    latest: (u64, Nanos),
    latest_was_repeated: bool,
    any_repeated: bool,
}

#[derive(Debug)]
pub struct Sender {
    /// Every packet that the peer has not delivered, in order.
    queue: Packets,
    /// The sequence number of the first.
    base: u64,
    /// How many have been transmitted.
    sent: usize,
    weight: usize,
    in_flight: u32,
    lost: u32,
    /// Packets in flight since the last that asked for an acknowledgement.
    unasked: u32,
    /// On a link that loses nothing, the weight of those.
    unasked_weight: u32,
    /// The stamp of the last transmission.
    stamp: u64,
    /// The highest stamp that is known to have arrived.
    confirmed: u64,
    /// One past the highest sequence number that has been repeated.
    repeated_to: u64,
    /// Transmissions up to this stamp were in flight while this endpoint was not running.
    untimed_to: u64,
    /// When the timeout began: at the last transmission or the last news.
    waiting_since: Nanos,
    /// When a packet that a later one overtook becomes overdue.
    overdue_at: Nanos,
    misses: u8,
    tolerance: u8,
    trip: RoundTrip,
    window: Window,
}

impl Sender {
    pub fn new(first_seq: u64, max_body: usize, link: Link) -> Self {
        // Half of the peer's window stays free, so that sending goes on while a loss is repaired.
        let max = ((WINDOW_BYTES / weight(max_body)).min(WINDOW) / 2) as u32;
        Self {
            queue: Packets::default(),
            base: first_seq,
            sent: 0,
            weight: 0,
            in_flight: 0,
            lost: 0,
            unasked: 0,
            unasked_weight: 0,
            stamp: 0,
            confirmed: 0,
            repeated_to: 0,
            untimed_to: 0,
            waiting_since: 0,
            overdue_at: NEVER,
            misses: 0,
            tolerance: FIRST_TOLERANCE,
            trip: RoundTrip::UNKNOWN,
            window: if link.reliable {
                Window::fixed(LOSSLESS_WINDOW)
            } else {
                Window::new(max)
            },
        }
    }

    /// The sequence number of the next packet to be transmitted for the first time.
    #[inline(always)]
    pub fn next_seq(&self) -> u64 {
        self.base + self.sent as u64
    }

    #[inline(always)]
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// The checksum of a packet that the peer has not delivered.
    pub fn sum_of(&self, seq: u64) -> Option<u32> {
        let at = seq.checked_sub(self.base)? as usize;
        (at < self.queue.len()).then(|| self.queue[at].sum)
    }

    /// Whether `count` more packets of `weight` in all fit the peer's window.
    #[inline(always)]
    pub fn has_room(&self, count: usize, weight: usize) -> bool {
        self.queue.len() + count <= WINDOW && self.weight + weight <= WINDOW_BYTES
    }

    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        self.sent < self.queue.len()
    }

    /// Whether the peer has every packet, delivered or not.
    pub fn is_flushed(&self) -> bool {
        !self.has_unsent() && self.unconfirmed() == 0
    }

    /// How many transmitted packets are not known to have arrived.
    pub fn unconfirmed(&self) -> u32 {
        self.in_flight + self.lost
    }

    #[inline(always)]
    fn is_window_open(&self) -> bool {
        self.in_flight < self.window.size()
    }

    /// Whether a new packet may be transmitted now, with none to go before it.
    #[inline(always)]
    pub fn can_launch(&self, weight: usize) -> bool {
        !self.has_unsent() && self.lost == 0 && self.is_window_open() && self.has_room(1, weight)
    }

    /// Adds a packet that has just been transmitted, as [`Sender::can_launch`] allowed.
    #[inline(always)]
    pub fn push_sent(
        &mut self,
        mut packet: Packet,
        purpose: Purpose,
        now: Nanos,
        link: Link,
        pool: &mut Pool,
    ) -> &mut Packet {
        self.count_sent(purpose, packet.weight, link);
        self.stamp += 1;
        self.waiting_since = now;
        (packet.fate, packet.stamp, packet.sent_at) = (Fate::InFlight, self.stamp, now);
        self.push(packet, pool)
    }

    #[inline(always)]
    pub fn push(&mut self, packet: Packet, pool: &mut Pool) -> &mut Packet {
        self.weight += packet.weight as usize;
        pool.outgoing += packet.weight as usize;
        self.queue.push(packet)
    }

    /// The purpose of the next new packet. Four acknowledgements a window keep it moving.
    #[inline(always)]
    pub fn next_purpose(&self, link: Link) -> Purpose {
        let quarter = self.window.size() / 4;
        let is_due = match link.reliable {
            true => {
                self.unasked + 1 >= quarter
                    || self.weight.min(self.unasked_weight as usize) >= WINDOW_BYTES / 4
            }
            false => self.unasked + 1 >= quarter.min(MAX_UNASKED),
        };
        if is_due {
            Purpose::Urgent
        } else {
            Purpose::Data
        }
    }

    /// Notes that the first unsent packet has been transmitted.
    #[inline(always)]
    fn count_sent(&mut self, purpose: Purpose, weight: u32, link: Link) {
        let is_unasked = purpose == Purpose::Data;
        self.unasked = if is_unasked { self.unasked + 1 } else { 0 };
        if link.reliable {
            // What has been acknowledged unasked does not count.
            let before = self.unasked_weight.min(self.weight as u32);
            self.unasked_weight = if is_unasked { before + weight } else { 0 };
        }
        self.in_flight += 1;
        self.sent += 1;
    }

    #[inline(always)]
    fn launch(&mut self, at: usize, cause: Cause, now: Nanos) {
        self.stamp += 1;
        self.waiting_since = now;
        let packet = &mut self.queue[at];
        packet.cause = cause;
        if cause != Cause::New {
            self.repeated_to = self.repeated_to.max(self.base + at as u64 + 1);
        }
        (packet.fate, packet.stamp, packet.sent_at) = (Fate::InFlight, self.stamp, now);
    }

    /// Transmits what the window allows, lost packets first.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        now: Nanos,
        link: Link,
        mut emit: impl FnMut(Purpose, u64, &Packet) -> Result<(), Busy>,
    ) -> Result<(), Busy> {
        let mut at = 0;
        while self.lost > 0 && self.is_window_open() {
            if self.queue[at].fate == Fate::Lost {
                emit(Purpose::Repeat, self.base + at as u64, &self.queue[at])?;
                self.lost -= 1;
                self.in_flight += 1;
                self.launch(at, Cause::Overtaken, now);
            }
            at += 1;
        }
        while self.has_unsent() && self.is_window_open() {
            let purpose = self.next_purpose(link);
            emit(purpose, self.next_seq(), &self.queue[self.sent])?;
            self.launch(self.sent, Cause::New, now);
            self.count_sent(purpose, self.queue[self.sent].weight, link);
        }
        Ok(())
    }

    /// Whether every packet of the queue is in flight for the first time, with no doubt about it.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        self.in_flight as usize == self.queue.len()
            && self.repeated_to <= self.base
            && self.overdue_at == NEVER
    }

    /// As [`Sender::acknowledge`] with nothing held, for a sender that [is calm](Sender::is_calm).
    #[inline(always)]
    pub fn acknowledge_calmly(&mut self, ack: u64, now: Nanos, link: Link, pool: &mut Pool) {
        let count = ack.wrapping_sub(self.base);
        if count == 0 || count > self.in_flight.into() {
            return;
        }
        let latest = (!link.reliable).then(|| &self.queue[count as usize - 1]);
        let latest = latest.map(|packet| (packet.stamp, packet.sent_at));
        let mut weight = 0;
        for _ in 0..count {
            weight += self.queue.pop(pool);
        }
        self.weight -= weight;
        pool.outgoing -= weight;
        if let Some(latest) = latest {
            self.note_news(latest.0, now);
            self.time_trip(latest, now);
            self.window.arrived(count as u32, self.in_flight);
        }
        self.base = ack;
        self.sent -= count as usize;
        self.in_flight -= count as u32;
        self.unasked = self.unasked.min(self.in_flight);
    }

    /// Takes in that the peer has delivered everything before `ack`, and holds the packets from
    /// there on whose bits are set in `held`.
    pub fn acknowledge(&mut self, ack: u64, held: &[u8], now: Nanos, link: Link, pool: &mut Pool) {
        if ack > self.next_seq() || (ack <= self.base && held.is_empty()) {
            return;
        }
        let was_in_flight = self.in_flight;
        let mut news = News::default();
        while self.base < ack {
            self.note_arrival(0, now, &mut news, pool);
            let weight = self.queue.pop(pool);
            self.weight -= weight;
            pool.outgoing -= weight;
            self.base += 1;
            self.sent -= 1;
        }
        if !held.is_empty() {
            self.note_held((self.base - ack) as usize, held, now, &mut news, pool);
        }
        self.unasked = self.unasked.min(self.in_flight);
        if link.reliable || news.count == 0 {
            return;
        }
        self.note_news(news.latest.0, now);
        // The answer to a repeated packet may be to either copy, so it times nothing (Karn).
        if !news.latest_was_repeated {
            self.time_trip(news.latest, now);
        }
        self.window.arrived(news.count, was_in_flight);
        if !held.is_empty() || news.any_repeated || self.overdue_at != NEVER {
            self.find_losses(now);
        }
    }

    /// Notes that the transmission `stamp` has arrived.
    #[inline(always)]
    fn note_news(&mut self, stamp: u64, now: Nanos) {
        // A timeout that passed unnoticed shows that the delay was here, and not on the path.
        if now > self.waiting_since + self.trip.timeout() && self.misses == 0 {
            self.untimed_to = self.stamp;
        }
        self.waiting_since = now;
        self.confirmed = self.confirmed.max(stamp);
    }

    /// Learns from the answer to a packet that was transmitted only once.
    #[inline(always)]
    fn time_trip(&mut self, (stamp, sent_at): (u64, Nanos), now: Nanos) {
        self.misses = 0;
        if stamp > self.untimed_to {
            self.trip.record(now.saturating_sub(sent_at));
        }
    }

    #[cold]
    fn note_held(
        &mut self,
        skip: usize,
        held: &[u8],
        now: Nanos,
        news: &mut News,
        pool: &mut Pool,
    ) {
        for (at, bit) in (0..self.sent).zip(skip..8 * held.len()) {
            if held[bit / 8] >> (bit % 8) & 1 == 1 {
                self.note_arrival(at, now, news, pool);
            }
        }
    }

    #[inline(always)]
    fn note_arrival(&mut self, at: usize, now: Nanos, news: &mut News, pool: &mut Pool) {
        let packet = &mut self.queue[at];
        let fate = std::mem::replace(&mut packet.fate, Fate::Arrived);
        match fate {
            Fate::InFlight => self.in_flight -= 1,
            Fate::Lost => self.lost -= 1,
            Fate::Unsent | Fate::Arrived => return,
        }
        pool.give(std::mem::take(&mut packet.long));
        news.count += 1;
        let is_repeated = packet.cause != Cause::New;
        news.any_repeated |= is_repeated;
        let first_copy_arrived =
            is_repeated && self.trip.is_too_soon(now.saturating_sub(packet.sent_at));
        if fate == Fate::Lost || (first_copy_arrived && packet.cause == Cause::Overtaken) {
            self.tolerance = (self.tolerance + 1).min(MAX_TOLERANCE);
        }
        if first_copy_arrived {
            news.latest_was_repeated = true;
        } else if packet.stamp > news.latest.0 {
            news.latest = (packet.stamp, packet.sent_at);
            news.latest_was_repeated = is_repeated;
        }
    }

    /// Gives up on the packets that later ones have overtaken by far enough, or for long enough.
    #[cold]
    fn find_losses(&mut self, now: Nanos) {
        self.overdue_at = NEVER;
        let timeout = self.trip.overdue();
        for at in 0..self.sent {
            let packet = &mut self.queue[at];
            if packet.fate != Fate::InFlight || packet.stamp >= self.confirmed {
                continue;
            }
            let overdue_at = packet.sent_at + timeout;
            if packet.stamp + u64::from(self.tolerance) <= self.confirmed || overdue_at <= now {
                packet.fate = Fate::Lost;
                self.in_flight -= 1;
                self.lost += 1;
                self.window.lost(packet.stamp, self.stamp);
            } else {
                self.overdue_at = self.overdue_at.min(overdue_at);
            }
        }
    }

    /// When [`Sender::expire`] next has something to do.
    #[inline(always)]
    pub fn deadline(&self) -> Nanos {
        if self.sent == 0 {
            return NEVER;
        }
        let timeout = match self.misses {
            0 => self.trip.timeout(),
            misses => self.trip.backed_off(misses, mix(self.base, self.stamp)),
        };
        self.overdue_at.min(self.waiting_since + timeout)
    }

    /// Acts on a deadline that has passed. Says whether to ask the peer for an acknowledgement.
    ///
    /// Silence is more often a busy peer than a loss. So a timeout repeats only the latest packet
    /// and leaves the window alone, and the answer shows what else is missing.
    #[cold]
    pub fn expire(
        &mut self,
        now: Nanos,
        emit: impl FnOnce(Purpose, u64, &Packet) -> Result<(), Busy>,
    ) -> Result<bool, Busy> {
        if self.overdue_at <= now {
            self.find_losses(now);
            return Ok(false);
        }
        let in_flight = (0..self.sent).filter(|at| self.queue[*at].fate == Fate::InFlight);
        let latest = in_flight.max_by_key(|at| self.queue[*at].stamp);
        if let Some(at) = latest {
            emit(Purpose::Repeat, self.base + at as u64, &self.queue[at])?;
            self.launch(at, Cause::Timeout, now);
        }
        self.waiting_since = now;
        self.misses = self.misses.saturating_add(1);
        Ok(latest.is_none())
    }

    /// Notes that the answer to a repeat brought news. So packets were lost, and the path has not
    /// become slower than the timeout: it would have answered the first copy first.
    pub fn end_backoff(&mut self) {
        self.misses = 0;
    }

    /// Frees the queue's memory if it is empty.
    pub fn shrink(&mut self) {
        if self.queue.len() == 0 {
            self.queue = Packets::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{MICROSECOND, MILLISECOND};
    use super::*;

    const LOSSY: Link = Link {
        reliable: false,
        ordered: false,
        checked: false,
    };
    const TRIP: Nanos = 20 * MICROSECOND;

    struct Bench {
        sender: Sender,
        pool: Pool,
        now: Nanos,
    }

    impl Bench {
        /// A sender that has timed so many round trips.
        fn after(trips: usize) -> Self {
            let mut bench = Self {
                sender: Sender::new(0, 1000, LOSSY),
                pool: Pool::default(),
                now: 0,
            };
            for _ in 0..trips {
                bench.send(1);
                bench.acknowledge_after(TRIP, 1);
            }
            bench
        }

        fn send(&mut self, count: usize) {
            for _ in 0..count {
                let packet = Packet::new(1, 0, 0, 0);
                (self.sender).push_sent(packet, Purpose::Data, self.now, LOSSY, &mut self.pool);
            }
        }

        fn acknowledge_after(&mut self, pause: Nanos, count: u64) {
            self.now += pause;
            let ack = self.sender.base + count;
            (self.sender).acknowledge(ack, &[], self.now, LOSSY, &mut self.pool);
        }

        fn time_out(&mut self) {
            self.now = self.sender.deadline();
            assert_eq!(self.sender.expire(self.now, |_, _, _| Ok(())), Ok(false));
        }
    }

    #[test]
    fn its_own_absence_does_not_lengthen_the_timeout() {
        for trips in [0, 50] {
            let mut bench = Bench::after(trips);
            let before = bench.sender.trip.timeout();
            bench.send(3);
            bench.acknowledge_after(60_000 * MILLISECOND, 1);
            bench.acknowledge_after(0, 1);
            let Bench { sender, pool, now } = &mut bench;
            sender.acknowledge_calmly(sender.next_seq(), *now, LOSSY, pool);
            assert_eq!(sender.trip.timeout(), before);
        }
    }

    #[test]
    fn a_needless_timeout_is_not_taken_for_reordering() {
        let mut bench = Bench::after(50);
        bench.send(1);
        bench.time_out();
        bench.acknowledge_after(TRIP / 4, 1);
        assert_eq!(bench.sender.tolerance, FIRST_TOLERANCE);
    }
}
