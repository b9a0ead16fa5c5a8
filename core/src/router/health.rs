//! Deciding which of a session's lanes are dead, which is the main one, and when all is lost.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::time::Duration;

use tautline_transport::connection::calling_time;
use tautline_transport::ip::Reach;
use tautline_transport::{Change, Loss, LossKind, Mark, Transport};

use super::lane::{Lane, Leaving};
use super::links::Link;
use super::path::Path;
use super::session::{Notice, Session};
use super::wire::NO_NIC;

/// The time between checks, while there is anything to check.
pub(super) const CHECK_GAP: Duration = Duration::from_millis(50);
/// A lane that has brought no answer for this long is suspect, if its link agrees.
const PATIENCE: Duration = Duration::from_millis(350);
/// How long a call may go unanswered before it is made afresh.
pub(super) const CALL_TIME: Duration = Duration::from_secs(2);
/// How long refusals must last to be believed. A firewall may be reloading, or the peer about to call.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// How a call ends that has reached the peer's host, and not the peer.
const REFUSALS: [LossKind; 2] = [LossKind::Refused, LossKind::Exited];
/// A server may be unable to call its client, which therefore tests a quiet lane, ever more rarely.
const HEARTBEATS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(10)];

impl Session {
    /// Looks at every lane, and says how soon that is due again.
    pub fn check<L: Transport>(
        &mut self,
        links: &mut [Link<L>],
        now: Duration,
    ) -> Option<Duration> {
        let positions = self.log.end + self.inbox.received;
        if positions != self.active.1 {
            self.active = (now, positions);
        }
        let heartbeat = (now.saturating_sub(self.active.0) / 4).clamp(HEARTBEATS[0], HEARTBEATS[1]);
        let (is_client, is_manual) = (
            self.address.has_mark(Mark::Dialled),
            !self.address.has_mark(Mark::Attentive),
        );
        let mut due = is_client.then_some(heartbeat / 2);
        let answered = self.lanes.iter().filter(|lane| lane.answered.is_some());
        let suspicion = answered.filter_map(|lane| lane.suspect).max();
        for at in 0..self.lanes.len() {
            let lane = &mut self.lanes[at];
            let (link, is_main) = (
                &mut links[usize::from(lane.link)],
                self.main == Some(lane.id),
            );
            let was_suspect = lane.suspect.is_some();
            lane.watch(link, now);
            lane.owes_ack |=
                lane.told != lane.brought || (is_main && self.told != self.inbox.received);
            let quiet = now.saturating_sub(lane.heard_at);
            let is_unsure = !lane.copies.is_empty() && quiet > CHECK_GAP
                || is_client && is_main && quiet >= heartbeat
                || Some(lane.heard_at) <= suspicion;
            lane.owes_probe |= is_unsure && lane.waiting.is_none() && lane.is_sound();
            // A program that makes its own progress answers packets only when it polls.
            let may_be_computing = is_manual && !link.has_sockets && self.answered.is_none();
            if lane.answered.is_none()
                && lane.suspect.is_some()
                && now >= lane.born + CALL_TIME
                && !may_be_computing
            {
                lane.condemned = Some(Duration::ZERO);
            }
            if lane.waiting.is_some() || lane.owes_ack || lane.owes_probe || !lane.copies.is_empty()
            {
                due = Some(if lane.is_sound() && quiet > GRACE {
                    PATIENCE
                } else {
                    CHECK_GAP
                })
                .min(due.or(Some(GRACE)));
            }
            if let Some(since) = lane.suspect.filter(|_| lane.answered.is_some()) {
                let id = lane.id;
                if !was_suspect {
                    self.probe_all_but(id);
                }
                // Only an answer by another way tells a dead path from a peer that is not listening.
                if self
                    .lanes
                    .iter()
                    .any(|other| other.is_sound() && other.heard_at > since)
                {
                    self.lanes[at].condemned.get_or_insert(now);
                }
            }
        }
        let is_settled = self.has_sound_lane()
            && self.notice.is_none()
            && [self.superseded, self.closed_at, self.broken_at] == [None; 3];
        if is_settled { due } else { Some(CHECK_GAP) }
    }

    /// Gives up one of two lanes between the same NICs, as when both ends have called at once.
    pub fn drop_twins(&mut self, own_id: u64) {
        for at in 0..self.lanes.len() {
            let lane = &self.lanes[at];
            let outranks = |twin: &Lane| match twin.path {
                Some(_) => twin.born > lane.born,
                None => self.address.identity().id < own_id,
            };
            let replaces = |twin: &Lane| {
                twin.ends() == lane.ends()
                    && twin.is_sound()
                    && Some(twin.heard_at) > lane.answered
                    && outranks(twin)
            };
            if lane.path.is_some()
                && lane.is_sound()
                && !lane.ends().contains(&NO_NIC)
                && self.lanes.iter().any(replaces)
            {
                self.lanes[at].leaving = Leaving::Asking;
            }
        }
    }

    /// Draws the consequences of a lane's end.
    pub fn bury(&mut self, lane: &Lane, now: Duration) {
        if lane.carried > self.log.acked {
            self.next = self.log.acked;
        }
        let has_failed = lane.leaving == Leaving::No;
        if let Some(path) = lane.path.map(|path| &mut self.paths[path]) {
            path.loss = lane.loss.clone().filter(|_| has_failed);
        }
        let kind = lane.loss.as_ref().map(|loss| loss.kind);
        let was_closed = lane.answered.is_some() && kind == Some(LossKind::Exited);
        if has_failed && lane.has_joined && !was_closed {
            self.broken_at = Some(now);
        }
        if lane.answered.is_some() {
            // An idle session may not have been judged for long.
            (self.stood_at, self.judged_at) = (now, now);
        } else if kind.is_some_and(|kind| REFUSALS.contains(&kind)) {
            self.refused_at = Some(now);
        }
        if lane.answered.is_none() || !has_failed {
            return;
        }
        if let Some(loss) = (lane.loss.as_ref()).filter(|loss| loss.kind == LossKind::Misbehaved) {
            self.fail(loss.clone());
        }
        if was_closed || self.closed_at.is_some() {
            self.closed_at = Some(now);
        }
        self.probe_all_but(lane.id);
        if self.main == Some(lane.id) || lane.carried > self.log.acked || !lane.copies.is_empty() {
            let name = lane.route.as_ref().map_or(String::new(), |it| {
                format!("{} on {}", it.spec.name, it.device)
            });
            let why = lane
                .loss
                .as_ref()
                .map_or("packets stopped getting through", |loss| &loss.detail);
            self.notice = Some(Notice {
                change: Change::Failover(format!("{name}: {why}")),
                since: now,
            });
        }
        if self.main == Some(lane.id) {
            self.home.get_or_insert(lane.ends());
        }
    }

    pub fn choose_main(&mut self, now: Duration) {
        let standing = |lane: &&Lane| {
            let (is_main, has_answered) = (self.main == Some(lane.id), lane.answered.is_some());
            let is_trusted = lane.suspect.is_none() || (is_main && has_answered);
            (
                has_answered,
                is_trusted,
                lane.has_joined,
                lane.merit(),
                self.home == Some(lane.ends()),
                // Each end numbers its NICs by merit.
                Reverse(lane.ends().map(u16::from).iter().sum::<u16>()),
                is_main,
            )
        };
        let best = self
            .lanes
            .iter()
            .filter(|lane| lane.is_open())
            .max_by_key(standing);
        let (id, is_home) = (
            best.map(|lane| lane.id),
            best.is_some_and(|lane| self.home == Some(lane.ends())),
        );
        let former = std::mem::replace(&mut self.main, id);
        if former == id {
            return;
        }
        if let Some(at) = former.and_then(|id| self.place(id))
            && self.lanes[at].answered.is_none()
            && std::mem::take(&mut self.lanes[at].carried) > 0
        {
            // Whoever took those frames may not be the peer.
            (self.next, self.flushed) = (self.log.acked, 0);
        }
        self.home.take_if(|_| is_home);
        if self
            .notice
            .as_ref()
            .is_none_or(|notice| notice.change == Change::Settled)
        {
            let change = if is_home {
                Change::Recovery
            } else {
                Change::Settled
            };
            self.notice = Some(Notice { change, since: now });
        }
    }

    /// Fails the session if the peer has gone, or no way to it has been found in time.
    pub fn judge(&mut self, now: Duration, silence: Duration) {
        // A process that was stopped must still get to try its other paths.
        let gap = now.saturating_sub(std::mem::replace(&mut self.judged_at, now));
        let unused = gap.saturating_sub(GRACE / 4);
        self.stood_at += unused;
        self.closed_at = self.closed_at.map(|at| at + unused);
        let is_past = |moment: Duration, time| now.saturating_sub(moment) >= time;
        if self.has_sound_lane() {
            self.closed_at.take_if(|at| is_past(*at, GRACE));
            self.broken_at.take_if(|at| is_past(*at, GRACE));
        } else if let Some(at) = &mut self.broken_at {
            *at = now;
        }
        // A firewall refuses calls just as the host of a dead process does, so that alone proves no exit.
        let is_refused = self.refused_at.is_some_and(|at| !is_past(at, PATIENCE));
        let is_quiet = || {
            self.lanes
                .iter()
                .all(|lane| !lane.was_heard && is_past(lane.heard_at, GRACE))
        };
        // A live peer also closes a lane, for another that it has heard, and its `LEAVE` may find no room.
        let rivals =
            || (self.lanes.iter()).filter(|lane| lane.has_joined || lane.answered.is_some());
        let has_closed = self.closed_at.is_some_and(|at| {
            let is_alone = self.broken_at.is_none() && rivals().next().is_none();
            is_alone
                || (is_refused && is_past(at, GRACE) && rivals().all(|lane| lane.suspect.is_some()))
        });
        let has_moved_on = self
            .superseded
            .is_some_and(|at| self.lanes.is_empty() || is_past(at, GRACE) && is_quiet());
        if has_closed || has_moved_on {
            return self.fail(Loss::exited());
        }
        let stands =
            |lane: &&Lane| lane.answered.is_some() || (lane.has_joined && lane.suspect.is_none());
        if let Some(lane) = self
            .lanes
            .iter()
            .filter(stands)
            .min_by_key(|lane| lane.born)
        {
            // A new call is not yet known to have got anywhere.
            if lane.answered.is_some() || is_past(lane.born, CALL_TIME) {
                self.stood_at = now;
            }
            return;
        }
        let has_met = |kind| {
            let mut losses = self.paths.iter().filter_map(|path| path.loss.as_ref());
            losses.any(|loss| loss.kind == kind)
        };
        let has_failed = |path: &Path| path.loss.is_some() || !self.may_try(path);
        let search = calling_time(&self.address, silence);
        let (kind, time) = match (self.answered, self.paths.iter().all(has_failed)) {
            (None, true) if has_met(LossKind::Limit) => (LossKind::Limit, Duration::ZERO),
            (None, true) if REFUSALS.into_iter().any(has_met) => (LossKind::Refused, GRACE),
            (None, true) => (LossKind::Unreachable, GRACE),
            (Some(_), _) if is_refused => (LossKind::Unreachable, GRACE),
            _ => (LossKind::Unreachable, search),
        };
        if is_past(self.stood_at, time.min(search)) {
            let tried = Vec::from_iter(self.paths.iter().map(Path::account)).join("; ");
            let remedy = match kind {
                LossKind::Unreachable => {
                    ". Check that it runs, the routes and firewalls between the hosts, and TAUTLINE_PROVIDER and TAUTLINE_DEVICE on both"
                }
                _ => "",
            };
            self.fail(Loss::new(kind, format!("tried {tried}{remedy}")));
        }
    }

    /// A path through a device that the user has ruled out is only for a peer with no other.
    pub fn may_try(&self, path: &Path) -> bool {
        let is_routed = |other: &Path| other.link == path.link && other.reach == Reach::Routed;
        path.reach < Reach::Detour
            || (path.reach == Reach::Detour && !self.paths.iter().any(is_routed))
    }
}

impl Lane {
    fn watch<L: Transport>(&mut self, link: &mut Link<L>, now: Duration) {
        if std::mem::take(&mut self.was_heard) {
            (self.heard_at, self.waiting, self.suspect, self.condemned) = (now, None, None, None);
        }
        let is_expecting = self.answered.is_none() || self.sent > self.arrived;
        if std::mem::take(&mut self.was_used) || is_expecting {
            self.waiting.get_or_insert(now);
        }
        if self.waiting.is_none_or(|since| now < since + PATIENCE) {
            return;
        }
        if !self.has_joined || link.link.is_stuck(self.id) {
            self.suspect.get_or_insert(now);
        } else {
            (self.waiting, self.suspect, self.condemned) =
                (is_expecting.then_some(now), None, None);
        }
    }
}
