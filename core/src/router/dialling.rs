//! Choosing the next path to try, and trying it.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::time::Duration;

use tautline_transport::Transport;

use super::health::CALL_TIME;
use super::lane::Lane;
use super::links::Link;
use super::path::Path;
use super::sending::is_comparable;
use super::session::Session;
use super::table::{Owner, Table};
use super::wire::NO_NIC;

/// The start that a path has on the next. A better provider has a longer one, on first contact.
const LEAD: Duration = Duration::from_millis(200);
pub(super) const PROVIDER_LEAD: Duration = Duration::from_secs(1);
/// The longest pause between tries of a path that has never worked, while another does.
const LONGEST_PAUSE: Duration = Duration::from_secs(256);

impl Session {
    /// Whether a lane on this path would be of use, or could be made.
    fn wants(&self, index: usize, path: &Path, has_sockets: bool) -> bool {
        let ends = path.nics.map(|nic| nic.number);
        let covers = |lane: &Lane| {
            let dialled = lane.path.map(|other| &self.paths[other]);
            let is_same_end = ends[1] != NO_NIC && ends[1] == lane.ends()[1];
            match has_sockets {
                // A socket that is stuck may have lost only its place in a firewall's table.
                true if lane.answered.is_some() && !lane.is_sound() => false,
                true => {
                    lane.path == Some(index)
                        || (is_same_end && [NO_NIC, lane.ends()[0]].contains(&ends[0]))
                }
                false => {
                    is_same_end
                        || dialled
                            .is_some_and(|other| other.address.links().eq(path.address.links()))
                }
            }
        };
        let is_of_use = match self
            .main_lane()
            .filter(|_| self.has_sound_lane())
            .map(Lane::merit)
        {
            None => true,
            Some(main) => {
                let is_home = self
                    .home
                    .is_some_and(|home| home[1] == ends[1] && ends[1] != NO_NIC);
                path.merit() > main
                    || is_home
                    || (self.wants_stripes && is_comparable(path.merit(), main))
            }
        };
        is_of_use && self.may_try(path) && !self.lanes.iter().any(covers)
    }

    /// When a path may be tried next.
    fn due(&self, path: &Path) -> Duration {
        let is_troubled = !self.has_sound_lane();
        let is_home = self.home.is_some_and(|home| home[1] == path.nics[1].number);
        let pause = match path.tries {
            0 => Duration::ZERO,
            _ if is_troubled => LEAD,
            _ if path.has_worked || is_home => PROVIDER_LEAD,
            tries => (PROVIDER_LEAD * (1 << tries.min(16))).min(LONGEST_PAUSE),
        };
        let last = self
            .lanes
            .iter()
            .filter(|lane| is_troubled && lane.answered.is_none())
            .map(|lane| {
                let lead = match self.answered {
                    // Its host has taken the call, and it may only be busy.
                    _ if lane.has_joined
                        && lane.suspect.is_none()
                        && !self.lanes.iter().any(|it| it.suspect.is_some()) =>
                    {
                        CALL_TIME
                    }
                    None if lane.class < path.class => PROVIDER_LEAD,
                    _ => LEAD,
                };
                lane.born + lead
            });
        last.chain([path.tried_at + pause])
            .max()
            .unwrap_or_default()
    }
}

impl Table {
    /// Calls the paths whose time has come, and says when the next one's will.
    pub fn dial<L: Transport>(
        &mut self,
        key: usize,
        links: &mut [Link<L>],
        now: Duration,
    ) -> Option<Duration> {
        loop {
            let session = &self.sessions[key];
            let identity = session.address.identity();
            let is_free = |link| {
                self.occupant(link, identity)
                    .is_none_or(|id| self.owner(id) == Owner::Stranger)
            };
            let is_wanted = |&(index, path): &(usize, &Path)| {
                session.wants(index, path, links[usize::from(path.link)].has_sockets)
                    && is_free(path.link)
            };
            let wanted = session.paths.iter().enumerate().filter(is_wanted);
            let order = |path: &Path| {
                (
                    session.due(path).max(now),
                    path.tries,
                    path.class,
                    path.reach,
                    Reverse(path.merit()),
                )
            };
            let ((due, ..), index) = wanted.map(|(index, path)| (order(path), index)).min()?;
            if due > now {
                return Some(due);
            }
            self.call(key, index, links, now);
        }
    }

    fn call<L: Transport>(
        &mut self,
        key: usize,
        index: usize,
        links: &mut [Link<L>],
        now: Duration,
    ) {
        let path = &mut self.sessions[key].paths[index];
        (path.tries, path.tried_at) = (path.tries.saturating_add(1), now);
        let (address, number) = (path.address, path.link);
        let link = &mut links[usize::from(number)];
        // The peer's own call may have come first.
        let admitted = self.occupant(number, address.identity());
        let id = admitted
            .unwrap_or_else(|| self.add_connection(number, address.identity(), Owner::Stranger));
        self.connections[id.index()].owner = Owner::Session(key);
        let own = link
            .nics
            .iter()
            .find_map(|(.., addresses)| addresses.first().copied());
        let mut lane = Lane::new(id, number, now);
        if admitted.is_none() {
            lane.loss = link
                .link
                .connect(id, &address, &own.unwrap_or(self.own))
                .err();
        }
        link.rouse();
        lane.path = Some(index);
        lane.describe(link);
        self.sessions[key].lanes.push(lane);
        self.list(key);
    }
}
