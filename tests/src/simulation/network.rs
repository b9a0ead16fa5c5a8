//! Hosts on one switch, and what befalls their packets.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;

const MIN_STEP: Duration = Duration::from_micros(10);
const MAX_STEP: Duration = Duration::from_millis(20);
/// The bytes that a packet takes on the wire beside its own.
const FRAMING: usize = 66;

/// What the network is like. Chances are for each packet.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The longest body of a packet.
    pub max_body: usize,
    /// The time from host to host, without queueing.
    pub delay: Duration,
    /// Each packet takes up to this much longer, so that later ones may overtake it.
    pub jitter: Duration,
    /// The speed of each host's cable.
    pub gigabits: u32,
    /// How many bytes the switch queues for one host before it drops.
    pub buffer: usize,
    /// The chance of a loss.
    pub loss: f32,
    /// The chance of a second copy, up to a second later.
    pub duplication: f32,
    /// The chance of a flipped bit, or of a cut.
    pub corruption: f32,
    /// The chance that the link has no room for a packet.
    pub refusal: f32,
    /// Whether a host with no endpoint says so, as a kernel does by ICMP.
    pub bounces: bool,
}

impl Default for Conditions {
    /// A faultless 10 Gb/s Ethernet.
    fn default() -> Self {
        Self {
            max_body: 1452,
            delay: Duration::from_micros(10),
            jitter: Duration::ZERO,
            gigabits: 10,
            buffer: 1 << 20,
            loss: 0.0,
            duplication: 0.0,
            corruption: 0.0,
            refusal: 0.0,
            bounces: true,
        }
    }
}

/// Counts of packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Handed to the network.
    pub sent: u64,
    /// Dropped by a full queue.
    pub overflowed: u64,
    /// Damaged on the way.
    pub corrupted: u64,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Packet {
    due: Duration,
    number: u64,
    pub from: u32,
    /// Whether it is the receiver's own, sent back by a host with no endpoint.
    pub is_bounce: bool,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
struct Host {
    /// How many times an endpoint has started or died here.
    life: u32,
    is_up: bool,
    cut_off_until: Duration,
    uplink_free_at: Duration,
    downlink_free_at: Duration,
    coming: BinaryHeap<Reverse<Packet>>,
}

pub(super) struct Network {
    pub now: Duration,
    pub rng: Rng,
    pub conditions: Conditions,
    pub tally: Tally,
    hosts: Vec<Host>,
    step: Duration,
}

impl Network {
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        Self {
            now: Duration::from_secs(1),
            rng: Rng::with_seed(seed),
            conditions,
            tally: Tally::default(),
            hosts: Vec::new(),
            step: MIN_STEP,
        }
    }

    fn host(&mut self, host: u32) -> &mut Host {
        if self.hosts.len() <= host as usize {
            self.hosts.resize_with(host as usize + 1, Host::default);
        }
        &mut self.hosts[host as usize]
    }

    /// Packets on their way to the last endpoint here reach the new one.
    pub fn boot(&mut self, host: u32) -> u32 {
        let host = self.host(host);
        (host.life, host.is_up) = (host.life + 1, true);
        host.life
    }

    pub fn kill(&mut self, host: u32) {
        let host = self.host(host);
        (host.life, host.is_up) = (host.life + 1, false);
    }

    pub fn is_alive(&self, host: u32, life: u32) -> bool {
        self.hosts[host as usize].life == life
    }

    pub fn partition(&mut self, host: u32, time: Duration) {
        self.host(host).cut_off_until = self.now + time;
    }

    pub fn step(&mut self) {
        let coming = self.hosts.iter().filter_map(|host| host.coming.peek());
        let dues = coming.map(|Reverse(packet)| packet.due);
        let next = dues.filter(|due| *due > self.now).min();
        let limit = self.now + self.step;
        self.now = next.map_or(limit, |due| due.clamp(self.now + MIN_STEP, limit));
        self.step = (2 * self.step).min(MAX_STEP);
    }

    pub fn happens(&mut self, chance: f32) -> bool {
        chance > 0.0 && self.rng.f32() < chance
    }

    /// Carries a packet. A `reliable` link only delays, and a `checked` one drops what is damaged.
    pub fn carry(
        &mut self,
        (from, to): (u32, u32),
        bytes: Vec<u8>,
        link: tautline_transport::Link,
    ) {
        let (now, conditions) = (self.now, self.conditions);
        self.tally.sent += 1;
        self.step = MIN_STEP;
        let time_for = |len: usize| Duration::from_nanos(8 * len as u64) / conditions.gigabits;
        let on_wire = time_for(bytes.len() + FRAMING);
        let sender = self.host(from);
        sender.uplink_free_at = sender.uplink_free_at.max(now) + on_wire;
        let at_switch = sender.uplink_free_at;
        let healed = sender.cut_off_until.max(self.host(to).cut_off_until);
        let is_full = self.host(to).downlink_free_at > now + time_for(conditions.buffer);
        if !link.reliable && (healed > now || is_full || self.happens(conditions.loss)) {
            self.tally.overflowed += u64::from(is_full);
            return;
        }
        let jitter = conditions.jitter.mul_f32(self.rng.f32());
        let receiver = self.host(to);
        receiver.downlink_free_at = receiver.downlink_free_at.max(now) + on_wire;
        let mut packet = Packet {
            due: receiver.downlink_free_at.max(at_switch).max(healed) + conditions.delay + jitter,
            number: self.tally.sent,
            from,
            is_bounce: false,
            bytes,
        };
        if !self.host(to).is_up {
            if conditions.bounces || link.reliable {
                (packet.from, packet.is_bounce) = (to, true);
                self.host(from).coming.push(Reverse(packet));
            }
            return;
        }
        if !link.reliable && self.happens(conditions.duplication) {
            let mut copy = packet.clone();
            copy.due += Duration::from_micros(1 << self.rng.u32(..=20));
            self.host(to).coming.push(Reverse(copy));
        }
        if !link.reliable && self.happens(conditions.corruption) {
            if link.checked {
                return;
            }
            self.damage(&mut packet.bytes);
        }
        self.host(to).coming.push(Reverse(packet));
    }

    fn damage(&mut self, bytes: &mut Vec<u8>) {
        self.tally.corrupted += 1;
        let at = self.rng.usize(..bytes.len());
        match self.rng.u8(..9) {
            8 => bytes.truncate(at),
            bit => bytes[at] ^= 1 << bit,
        }
    }

    /// The next packet that has reached a host.
    pub fn collect(&mut self, host: u32) -> Option<Packet> {
        let coming = &mut self.hosts[host as usize].coming;
        if coming.peek()?.0.due > self.now {
            return None;
        }
        self.step = MIN_STEP;
        coming.pop().map(|Reverse(packet)| packet)
    }
}

/// A simulated cluster. Hosts are numbered from 0, and each runs at most one endpoint.
#[derive(Clone)]
pub struct World(pub(super) Arc<Mutex<Network>>);
