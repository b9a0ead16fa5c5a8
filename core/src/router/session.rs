//! One life of the traffic with a peer on another host, which outlasts the lanes that carry it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::time::Duration;

use tautline_transport::{Address, Change, Loss, PeerId, Route};

use super::inbox::Inbox;
use super::lane::Lane;
use super::links::Nic;
use super::log::Log;
use super::path::Path;
use super::wire::Key;

/// A change of route that the engine is to be told of, once the new lane has proved itself.
#[derive(Debug)]
pub(super) struct Notice {
    pub change: Change,
    pub since: Duration,
}

#[derive(Debug)]
pub(super) struct Session {
    /// The engine's number. A session has none while an earlier one with the same endpoint lasts.
    pub peer: Option<PeerId>,
    pub address: Address,
    /// Our name for it, and the peer's or 0.
    pub epoch: u64,
    pub peer_epoch: u64,
    pub lanes: Vec<Lane>,
    /// The lane for all but the bulk of long transfers.
    pub main: Option<PeerId>,
    /// The route that the engine knows.
    pub route: Option<Route>,

    pub log: Log,
    /// The position of the next thing to send.
    pub next: u64,
    /// What the peer's host is known to hold.
    pub flushed: u64,
    /// Whether the stream that is going out is long, and whether any has been.
    pub is_long: bool,
    pub wants_stripes: bool,
    pub has_sent_aliases: bool,

    pub inbox: Inbox,
    /// The position that the peer was last told of.
    pub told: u64,
    /// Addresses of the peer's that have yet to become paths.
    pub offers: Vec<(Address, Nic)>,
    pub aliases: VecDeque<[Key; 2]>,

    pub paths: Vec<Path>,
    /// Whether it has been counted as one that the best provider does not reach.
    pub has_fallen_back: bool,
    /// The ends of the main lane that failed.
    pub home: Option<[u8; 2]>,
    pub notice: Option<Notice>,
    pub born: Duration,
    /// When the peer first answered.
    pub answered: Option<Duration>,
    /// When it last had a lane that stood, moved on by the time since then in which it made no call.
    pub stood_at: Duration,
    pub judged_at: Duration,
    /// When it last carried anything, and the sum of its positions then.
    pub active: (Duration, u64),
    /// When the peer last closed a lane unannounced, as its end does, and when a lane that it may have
    /// heard last failed otherwise. Each is forgotten once another lane has outlasted it for a while.
    pub closed_at: Option<Duration>,
    pub broken_at: Option<Duration>,
    /// When a call was last refused.
    pub refused_at: Option<Duration>,
    /// When the peer was found to have begun another session.
    pub superseded: Option<Duration>,
    pub loss: Option<Loss>,
    pub is_reported: bool,
    /// Whether it is in the list of those with work to do.
    pub is_listed: bool,
}

impl Session {
    pub fn new(address: Address, epoch: u64, now: Duration) -> Self {
        Self {
            peer: None,
            address,
            epoch,
            peer_epoch: 0,
            lanes: Vec::new(),
            main: None,
            route: None,
            log: Log::default(),
            next: 0,
            flushed: 0,
            is_long: false,
            wants_stripes: false,
            has_sent_aliases: false,
            inbox: Inbox::default(),
            told: 0,
            offers: vec![(address, Nic::UNKNOWN)],
            aliases: VecDeque::new(),
            paths: Vec::new(),
            has_fallen_back: false,
            home: None,
            notice: None,
            born: now,
            answered: None,
            stood_at: now,
            judged_at: now,
            active: (now, 0),
            closed_at: None,
            broken_at: None,
            refused_at: None,
            superseded: None,
            loss: None,
            is_reported: false,
            is_listed: false,
        }
    }

    /// Where a lane is in `lanes`.
    #[inline(always)]
    pub fn place(&self, id: PeerId) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.id == id)
    }

    pub fn main_lane(&self) -> Option<&Lane> {
        self.lanes.get(self.place(self.main?)?)
    }

    pub fn has_sound_lane(&self) -> bool {
        self.lanes.iter().any(Lane::is_sound)
    }

    /// Whether it has work that no link will announce.
    pub fn needs_tending(&self) -> bool {
        let is_due = |lane: &Lane| lane.loss.is_some() || lane.route.is_none();
        self.loss.is_none()
            && (self.lanes.iter().any(is_due) || (self.peer.is_none() && self.lanes.is_empty()))
    }

    /// Asks for a sign of life on every lane but one.
    pub fn probe_all_but(&mut self, id: PeerId) {
        for lane in self
            .lanes
            .iter_mut()
            .filter(|lane| lane.id != id && lane.is_sound())
        {
            lane.owes_probe = true;
        }
    }

    /// Ends it. The first loss is the one reported.
    #[cold]
    pub fn fail(&mut self, loss: Loss) {
        self.loss.get_or_insert(loss);
    }
}
