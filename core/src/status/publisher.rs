//! Takes an endpoint's figures now and then, adds what needs a memory of earlier ones, and
//! publishes them. Once its tables have grown it allocates nothing.

use std::time::Duration;

use foldhash::HashMap;

use super::figures::{Flow, PeerStatus, Status, Summary, Waiting, now};
use super::file::Writer;
use crate::Counters;

/// The least time between two publications, and between two when nothing is sent or received.
const BUSY_GAP: Duration = Duration::from_millis(100);
const QUIET_GAP: Duration = Duration::from_secs(1);
/// About a thousand times what each costs, so that a large endpoint spends no larger share.
const GAP_FOR_OPERATION: Duration = Duration::from_micros(10);
const GAP_FOR_PEER: Duration = Duration::from_micros(200);

/// The tables start with this room. They would otherwise grow well after a small job has settled.
const FIRST_PEERS: usize = 4;
const FIRST_OPERATIONS: usize = 256;

/// What is known of a peer from earlier figures.
#[derive(Clone, Copy)]
struct Earlier {
    status: PeerStatus,
    /// When its flows were taken.
    at: u64,
    is_connected: bool,
}

pub(crate) struct Publisher {
    pub status: Status,
    earlier: HashMap<u64, Earlier>,
    /// By the place of each operation: its name, and when it was first seen.
    sightings: Vec<(u64, u64)>,
    /// The provider for peers that lack the chosen one.
    pub fallback: Option<&'static str>,
    file: Option<Writer>,
    /// The endpoint's time at the last publication, and a sign of the traffic until then.
    last: Option<(Duration, Counters)>,
    /// Whether the figures are known to be out of date.
    is_behind: bool,
}

impl Publisher {
    /// An endpoint works as well without its file, so a failure to make that is not an error.
    pub fn new(publishes: bool, fallback: Option<&'static str>) -> Self {
        let failed =
            |error: &_| tracing::debug!("`tautline top` will not see this endpoint: {error}");
        Self {
            status: Status {
                endpoint: Summary::default(),
                peers: Vec::with_capacity(FIRST_PEERS),
            },
            earlier: HashMap::with_capacity_and_hasher(FIRST_PEERS, Default::default()),
            sightings: Vec::with_capacity(FIRST_OPERATIONS),
            fallback,
            file: publishes
                .then(Writer::new)
                .and_then(|file| file.inspect_err(failed).ok()),
            last: None,
            is_behind: true,
        }
    }

    /// Something may have changed that no counter shows.
    pub fn fall_behind(&mut self) {
        self.is_behind = true;
    }

    /// When the next publication is due, and whether it has any news for certain.
    pub fn next(&self, counters: &Counters) -> Option<(Duration, bool)> {
        self.file.as_ref()?;
        let Some((at, before)) = self.last else {
            return Some((Duration::ZERO, true));
        };
        let sleeps = counters.sleeps;
        let has_news = self.is_behind || *counters != Counters { sleeps, ..before };
        let gap = if has_news { BUSY_GAP } else { QUIET_GAP };
        Some((at + gap + self.gap_for_size(), has_news))
    }

    fn gap_for_size(&self) -> Duration {
        GAP_FOR_OPERATION * self.sightings.len() as u32
            + GAP_FOR_PEER * self.status.peers.len() as u32
    }

    /// Starts a new set of figures.
    pub fn begin(&mut self, operations: usize) {
        self.status.peers.clear();
        self.status.endpoint.taken_at = now();
        self.sightings.resize(operations, (0, 0));
    }

    /// Stamps the operation at this place of the engine's table.
    pub fn sight(&mut self, place: usize, waiting: &mut Waiting) {
        let sighting = &mut self.sightings[place];
        if sighting.0 != waiting.id {
            *sighting = (waiting.id, self.status.endpoint.taken_at);
        }
        waiting.first_seen_at = sighting.1;
    }

    /// Works out the rates.
    pub fn finish(&mut self) {
        let at = self.status.endpoint.taken_at;
        self.status.endpoint.longest_gap = (QUIET_GAP + self.gap_for_size()).as_nanos() as u64;
        for peer in &mut self.status.peers {
            let earlier = self.earlier.entry(peer.id).or_insert(Earlier {
                status: *peer,
                at,
                is_connected: true,
            });
            let (before, time) = (earlier.status, Duration::from_nanos(at - earlier.at));
            peer.sent.continue_from(before.sent, time);
            peer.received.continue_from(before.received, time);
            earlier.is_connected = true;
            if time >= BUSY_GAP / 2 {
                (earlier.status, earlier.at) = (*peer, at);
            }
        }
        self.earlier
            .retain(|_, earlier| std::mem::take(&mut earlier.is_connected));
    }

    pub fn publish(&mut self, time: Duration, counters: Counters) {
        // A rate must be seen to fall to zero.
        let moves =
            |peer: &PeerStatus| peer.sent.messages_per_s + peer.received.messages_per_s > 0.0;
        (self.last, self.is_behind) = (Some((time, counters)), self.status.peers.iter().any(moves));
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write(&self.status)) {
            tracing::debug!("`tautline top` will not see this endpoint any more: {error}");
            self.file = None;
        }
    }
}

impl Flow {
    /// Too short a time says little, so the earlier rates then stand.
    fn continue_from(&mut self, before: Flow, time: Duration) {
        let rate = |new: u64, old| new.saturating_sub(old) as f64 / time.as_secs_f64();
        (self.messages_per_s, self.bytes_per_s) = match time >= BUSY_GAP / 2 {
            true => (
                rate(self.messages, before.messages),
                rate(self.bytes, before.bytes),
            ),
            false => (before.messages_per_s, before.bytes_per_s),
        };
    }
}
