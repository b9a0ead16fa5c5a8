//! Registrations and one-sided operations, each on the lane whose NIC its key is for.

use tautline_transport::{
    Access, Bulk, DestBuf, Memory, Mr, OneSided, PeerId, Plan, RemoteKey, Rma, Started, Transport,
};
use zerocopy::IntoBytes;

use super::lane::Lane;
use super::multipath::Multipath;
use super::sending::{LONG, is_comparable};
use super::session::Session;
use super::table::Service;
use super::wire::{self, Key};

/// Pieces of a striped message that one lane has under way. A faster lane then takes more of them.
const PIECES_PER_LANE: usize = 4;

impl Session {
    /// Where the lane is that leads to the peer's NIC of a key.
    fn lane_for(&self, remote: RemoteKey) -> Option<usize> {
        self.lanes.iter().position(|lane| {
            lane.answered.is_some() && lane.is_open() && lane.nics[1].number == remote.nic
        })
    }
}

impl<L: Transport> Multipath<L> {
    /// The link that serves a peer now, its number for the connection, and our NIC's.
    fn serving(&self, peer: PeerId) -> Option<(u8, PeerId, u8)> {
        match self.table.service(peer) {
            Service::Plain { link, id } => Some((link, id, 0)),
            Service::Session(key) => self.table.sessions[key].main_lane().map(place),
            Service::None => None,
        }
    }

    fn register(
        &mut self,
        (link, id, nic): (u8, PeerId, u8),
        open: impl FnOnce(&mut L, PeerId) -> Option<Mr>,
    ) -> Option<Mr> {
        let mr = open(&mut self.links[usize::from(link)].link, id)?;
        // The near link is 0.
        Some(Mr {
            link: link + 1,
            remote: RemoteKey { nic, ..mr.remote },
            ..mr
        })
    }
}

fn place(lane: &Lane) -> (u8, PeerId, u8) {
    (lane.link, lane.id, lane.nics[0].number)
}

impl<L: Transport> Bulk for Multipath<L> {
    fn is_better_offered(&mut self, to: PeerId, len: usize) -> bool {
        (self.serving(to)).is_some_and(|(link, id, _)| {
            self.links[usize::from(link)]
                .link
                .is_better_offered(id, len)
        })
    }

    fn plan(
        &mut self,
        from: PeerId,
        mut source: Option<RemoteKey>,
        into: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        let mut serving = self.serving(from);
        if let (Service::Session(key), Some(remote)) = (self.table.service(from), source) {
            let session = &self.table.sessions[key];
            match session.lane_for(remote) {
                Some(at) => serving = Some(place(&session.lanes[at])),
                None => source = None,
            }
        }
        serving.map_or(Plan::default(), |(link, id, _)| {
            self.links[usize::from(link)]
                .link
                .plan(id, source, into, len)
        })
    }
}

// SAFETY: each registration goes back to the link that made it, an alias with its first, and the links
// keep the trait's promises.
unsafe impl<L: Transport> Memory for Multipath<L> {
    unsafe fn register_mr(
        &mut self,
        to: PeerId,
        memory: DestBuf<'_>,
        access: Access,
    ) -> Option<Mr> {
        // SAFETY: passed on from the caller.
        self.register(self.serving(to)?, |link, id| unsafe {
            link.register_mr(id, memory, access)
        })
    }

    unsafe fn register_source(&mut self, to: PeerId, memory: DestBuf<'_>) -> Option<Mr> {
        // SAFETY: passed on from the caller.
        let open = |link: &mut L, id| unsafe { link.register_source(id, memory) };
        let mr = self.register(self.serving(to)?, open)?;
        let Service::Session(key) = self.table.service(to) else {
            return Some(mr);
        };
        let (session, is_long) = (&mut self.table.sessions[key], memory.len() > 2 * LONG);
        session.wants_stripes |= is_long;
        let main = session.main_lane().map(Lane::merit).filter(|_| is_long);
        let suits = |lane: &&Lane| {
            lane.link + 1 != mr.link
                && lane.is_sound()
                && main.is_some_and(|main| is_comparable(lane.merit(), main))
        };
        let alias = session
            .lanes
            .iter()
            .find(suits)
            .map(place)
            .and_then(|second| self.register(second, open));
        let session = &mut self.table.sessions[key];
        // Keys are used again, so one that has no alias now must be said to have none.
        session.has_sent_aliases |= alias.is_some();
        if session.has_sent_aliases {
            let keys = [
                mr.remote,
                alias.as_ref().map_or(mr.remote, |alias| alias.remote),
            ]
            .map(Key::from);
            session.log.push(
                &wire::frame(wire::ALIAS, 0, keys.as_bytes()),
                &mut self.table.spare,
            );
        }
        self.aliases
            .extend(alias.map(|alias| ((mr.link, mr.handle), alias)));
        Some(mr)
    }

    fn share(&mut self, to: PeerId, mr: &Mr) -> bool {
        let serving = self.serving(to).filter(|(link, ..)| link + 1 == mr.link);
        serving.is_some_and(|(link, id, _)| self.links[usize::from(link)].link.share(id, mr))
    }

    fn deregister_mr(&mut self, mr: Mr, is_idle: bool) {
        let alias = self
            .aliases
            .iter()
            .position(|(first, _)| *first == (mr.link, mr.handle));
        for mr in alias
            .map(|at| self.aliases.remove(at).1)
            .into_iter()
            .chain([mr])
        {
            self.links[usize::from(mr.link) - 1]
                .link
                .deregister_mr(mr, is_idle);
        }
    }
}

// SAFETY: an operation's end is reported by its link, or after its lane has been disconnected.
unsafe impl<L: Transport> Rma for Multipath<L> {
    #[inline(never)]
    unsafe fn one_sided(
        &mut self,
        to: &PeerId,
        mut remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        let key = match (self.table.service(*to), operation) {
            (Service::Plain { link, id }, _) => {
                // SAFETY: passed on from the caller.
                return unsafe {
                    self.links[usize::from(link)]
                        .link
                        .one_sided(&id, remote, offset, operation, token)
                };
            }
            (Service::None, _) => return Started::Refused,
            // If its path failed, nobody could say whether a NIC had performed it.
            (Service::Session(_), OneSided::Atomic(..)) => return Started::Unsupported,
            (Service::Session(key), _) => key,
        };
        let session = &mut self.table.sessions[key];
        let Some(mut at) = session.lane_for(remote) else {
            return Started::Refused;
        };
        let alias = session
            .aliases
            .iter()
            .find(|keys| keys[0] == remote.into() && keys[1] != keys[0]);
        if let Some(alias) = alias
            .map(|keys| RemoteKey::from(keys[1]))
            .filter(|_| matches!(operation, OneSided::Get(_)))
            && let Some(second) = session
                .lane_for(alias)
                .filter(|&second| session.lanes[second].is_sound())
        {
            if session.lanes[second].copies.len() < session.lanes[at].copies.len() {
                (at, remote) = (second, alias);
            }
            if session.lanes[at].copies.len() >= PIECES_PER_LANE {
                return Started::Busy;
            }
        }
        let lane = &mut session.lanes[at];
        let link = &mut self.links[usize::from(lane.link)];
        link.rouse();
        // SAFETY: passed on from the caller.
        let started = unsafe {
            link.link
                .one_sided(&lane.id, remote, offset, operation, token)
        };
        if started == Started::Pending {
            lane.copies.push_back(token);
            self.table.copying.entry(token).or_insert((key, 0)).1 += 1;
        }
        // A link may be busy because its path is dead.
        (lane.owes_probe, self.table.is_active) = (
            lane.owes_probe || started == Started::Busy && lane.copies.is_empty(),
            true,
        );
        started
    }
}
