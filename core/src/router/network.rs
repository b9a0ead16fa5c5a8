//! The network links as one transport.

#![forbid(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::time::Duration;

use tautline_transport::connection::Hello;
use tautline_transport::os::Socket;
use tautline_transport::{
    Address, Arm, Busy, Caps, Frame, LinkCounters, Loss, LossKind, PeerId, Route, Sink, Transport,
    Wait,
};

use super::intake::Intake;
use super::links::Link;
use super::multipath::Multipath;
use super::table::{Owner, Service, Table};

/// A link that polls by system call sits out one more round for each so many empty polls,
const EMPTY_POLLS_PER_REST: u32 = 16;
/// up to this many rounds, while another link has peers to serve.
const MAX_REST: u32 = 512;

#[inline(always)]
fn intake<'a, S, L>(
    sink: &'a mut S,
    table: &'a mut Table,
    number: u8,
    link: &Link<L>,
) -> Intake<'a, S> {
    Intake {
        sink,
        table,
        link: number,
        fallback: (link.class > 0).then_some(link.spec.name),
    }
}

impl<L: Transport> Multipath<L> {
    /// Has every link sit out some rounds. False if one is due to be polled.
    #[inline(always)]
    pub(super) fn rest(&mut self, rounds: u32) -> bool {
        self.links.iter_mut().all(|link| {
            link.rest
                .checked_sub(rounds)
                .map(|rest| link.rest = rest)
                .is_some()
        })
    }

    /// As [`Transport::poll`], while another transport serves `other_peers`.
    #[inline(always)]
    pub(super) fn poll_beside(&mut self, other_peers: usize, sink: &mut impl Sink) -> bool {
        let mut moved = false;
        for number in 0..self.links.len() {
            match &mut self.links[number].rest {
                0 => moved |= self.poll_link(number, other_peers, sink),
                rest => *rest -= 1,
            }
        }
        moved
    }

    #[inline(never)]
    fn poll_link(&mut self, number: usize, other_peers: usize, sink: &mut impl Sink) -> bool {
        let (link, own) = (&mut self.links[number], self.table.counts[number]);
        let mut moved = false;
        if own == 0 {
            link.rest = u32::MAX;
        } else if link
            .link
            .poll(&mut intake(sink, &mut self.table, number as u8, link))
        {
            (moved, link.empty_polls) = (true, 0);
        } else if own < self.table.connections.len() + other_peers
            && !link.spec.caps.contains(Caps::KERNEL_BYPASS)
        {
            link.empty_polls = link.empty_polls.saturating_add(1);
            link.rest = (link.empty_polls / EMPTY_POLLS_PER_REST).min(MAX_REST);
        }
        if !self.table.listed.is_empty() || !self.table.strays.is_empty() {
            self.tend_listed(sink);
        }
        moved
    }

    #[inline(never)]
    fn send_in_session(&mut self, key: usize, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        if self.table.sessions[key].is_listed {
            // An acknowledgement must not starve behind a stream.
            self.settle(key, self.table.clock.coarse());
        }
        let Table {
            sessions,
            spare,
            clock,
            is_active,
            ..
        } = &mut self.table;
        let session = &mut sessions[key];
        let (wanted_stripes, sent) = (
            session.wants_stripes,
            session.send(&mut self.links, (spare, clock), frame, more),
        );
        *is_active = true;
        if session.next != session.log.end || session.wants_stripes != wanted_stripes {
            self.table.list(key);
        }
        sent
    }
}

impl<L: Transport> Transport for Multipath<L> {
    fn reaches(&self, address: &Address) -> bool {
        self.links.iter().any(|link| link.link.reaches(address))
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        // Both ends try their links in the same order, so they agree.
        let first = (0..)
            .zip(&mut self.links)
            .find(|(_, link)| link.link.reaches(address));
        let (number, link) =
            first.ok_or_else(|| Loss::new(LossKind::Unreachable, "no provider in common"))?;
        let table = &mut self.table;
        link.rouse();
        if !table.needs_session(address) {
            let id = table.add_connection(number, address.identity(), Owner::Peer(peer));
            table.serve(peer, Service::Plain { link: number, id });
            if link.class > 0 {
                table.count_fallback(link.spec.name);
            }
            return link.link.connect(id, address, own);
        }
        let now = table.clock.coarse();
        // The peer's own call may have been waiting for the last session to end.
        let waiting = table.sessions_with(address.identity()).next();
        let key = waiting.unwrap_or_else(|| table.add_session(*address, now));
        table.serve(peer, Service::Session(key));
        table.list(key);
        self.advance(key, now);
        Ok(())
    }

    fn disconnect(&mut self, peer: PeerId) {
        match self.table.service(peer) {
            Service::Plain { id, .. } => self.close(id),
            Service::Session(key) => self.end_session(key),
            Service::None => return,
        }
        self.table.serve(peer, Service::None);
    }

    fn route(&self, peer: PeerId) -> Route {
        match self.table.service(peer) {
            Service::Plain { link, id } => self.links[usize::from(link)].link.route(id),
            Service::Session(key) => self.route_of(key),
            Service::None => self.links[0].link.route(PeerId(u32::MAX)),
        }
    }

    #[inline(never)]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        match self.table.service(to) {
            Service::Plain { link, id } => {
                let link = &mut self.links[usize::from(link)];
                link.rouse();
                link.link.try_send(id, frame, more)
            }
            Service::Session(key) => self.send_in_session(key, frame, more),
            Service::None => Err(Busy),
        }
    }

    #[inline]
    fn flush(&mut self) {
        self.links.iter_mut().for_each(|link| link.link.flush());
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.poll_beside(0, sink)
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink) {
        for (number, link) in (0..).zip(&mut self.links) {
            let had = self.table.counts[usize::from(number)];
            let mut intake = intake(sink, &mut self.table, number, link);
            link.link.tick(now, &mut intake);
            if link.link.poll(&mut intake) || self.table.counts[usize::from(number)] > had {
                link.rouse();
            }
        }
        self.tend_listed(sink);
        self.check(now, sink);
    }

    #[inline(never)]
    fn has_backlog(&self, peer: PeerId) -> bool {
        match self.table.service(peer) {
            Service::Plain { link, id } => self.links[usize::from(link)].link.has_backlog(id),
            Service::Session(key) => self.table.sessions[key].has_backlog(&self.links),
            Service::None => false,
        }
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        match self.table.service(peer) {
            Service::Plain { link, id } => self.links[usize::from(link)].link.is_flushed(id),
            Service::Session(key) => self.table.sessions[key].is_flushed(&mut self.links),
            Service::None => true,
        }
    }

    fn adopt(&mut self, socket: Socket, request: &Hello) -> Option<Socket> {
        self.links
            .iter_mut()
            .try_fold(socket, |socket, link| link.link.adopt(socket, request))
    }

    fn counters(&self) -> LinkCounters {
        let own = LinkCounters {
            fallbacks: self.table.fallbacks,
            ..LinkCounters::default()
        };
        self.links
            .iter()
            .fold(own, |sum, link| sum + link.link.counters())
    }
}

impl<L: Transport> Wait for Multipath<L> {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.links
            .iter()
            .flat_map(|link| link.link.wait_fds())
            .collect()
    }

    fn arm(&mut self) -> Arm {
        let now = self.table.clock.coarse();
        // The clock is coarse, and an earlier wake-up would find it unchanged.
        let time = self
            .next_check()
            .map(|due| due.saturating_sub(now).max(Duration::from_millis(4)));
        let table = &self.table;
        let has_work = |&key: &usize| {
            table
                .sessions
                .get(key)
                .is_some_and(|it| it.is_listed && it.needs_tending())
        };
        let own = if table.listed.iter().any(has_work) {
            Arm::Sleep(Some(Duration::from_micros(50)))
        } else {
            Arm::Sleep(time)
        };
        self.links
            .iter_mut()
            .fold(own, |arm, link| arm.and(link.link.arm()))
    }

    fn disarm(&mut self) {
        self.links.iter_mut().for_each(|link| link.link.disarm());
    }
}
