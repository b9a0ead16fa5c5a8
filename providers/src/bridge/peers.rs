//! Making, finding and ending connections.
//!
//! Each side of a connection is a session that starts with a hello and ends with a goodbye, so two
//! endpoints that connect at the same moment need no tie-break.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_int;
use std::time::Duration;

use foldhash::HashMap;
use tautline_hw::shared::Payload;
use tautline_libfabric::FI_EAGAIN;
use tautline_transport::{Address, Loss, LossKind, PeerId, PeerMap, Setup, Sink};

use super::beacon::Beacon;
use super::connection::{Connection, EMPTY};
use super::domain::Domain;
use super::headroom;
use super::mail::{Destination, Mail};
use super::sequence::WINDOW;
use super::wire::{Header, Hello, LedgerKey, class};

/// The most messages that are kept in case their hello is still to come.
const MAX_STRAYS: usize = 2 * WINDOW as usize;
/// How long such a message, or a goodbye that cannot be sent, is kept.
const KEEP: Duration = Duration::from_secs(1);

/// A last message that is still to be sent, or to complete.
struct Farewell {
    to: Destination,
    header: Option<Header>,
    since: Option<Duration>,
    /// Whether the peer does not know yet that the connection is over.
    is_news: bool,
}

pub(super) struct Peers {
    pub connections: PeerMap<Connection>,
    by_session: HashMap<u64, PeerId>,
    /// Peers that are owed a hello or an acknowledgement.
    pub owed: Vec<PeerId>,
    /// Hellos that have yet to be dealt with.
    arrivals: Vec<(u64, Hello)>,
    strays: VecDeque<(Header, Vec<u8>, Option<Duration>)>,
    farewells: Vec<Farewell>,
    pub beacon: Beacon,
    pub rejected: u64,
    pub ledger: LedgerKey,
    /// This endpoint's address, as far as the bridge knows it.
    pub own: Address,
    pub setup: Setup,
}

impl Peers {
    pub fn new(setup: &Setup, beacon: Beacon, own: Address, ledger: LedgerKey) -> Self {
        Self {
            connections: PeerMap::default(),
            by_session: HashMap::default(),
            owed: Vec::new(),
            arrivals: Vec::new(),
            strays: VecDeque::new(),
            farewells: Vec::new(),
            beacon,
            rejected: 0,
            ledger,
            own,
            setup: setup.clone(),
        }
    }

    fn resolve(&self, mail: &mut Mail, address: &Address) -> Result<Option<Destination>, Loss> {
        // Some providers block, or end the process, on the address of an endpoint that is gone.
        let is_there = self.beacon.sees(address.identity());
        if is_there == Some(false) {
            return Ok(None);
        }
        let name = address.locator(self.setup.spec.wire_id).unwrap_or_default();
        if is_there.is_none() && super::is_over_ip(self.setup.spec) && is_loopback(name) {
            let why = "it is on another host or in another network namespace, and libfabric \
                       listens only on loopback there; give it a device with TAUTLINE_DEVICE";
            return Err(Loss::new(LossKind::Unreachable, why));
        }
        let why = "libfabric does not accept its address; FI_LOG_LEVEL=warn shows why";
        let destination = mail.resolve(name);
        (destination.map(Some)).ok_or_else(|| Loss::new(LossKind::Unreachable, why))
    }

    pub fn open(&mut self, mail: &mut Mail, peer: PeerId, address: &Address) -> Result<(), Loss> {
        let hello = Hello {
            secret: address.identity().secret.into(),
            answers: 0.into(),
            ledger: self.ledger,
            address: self.own.to_bytes(),
        };
        let connection = Connection::new(address.identity(), self.resolve(mail, address)?, hello);
        self.connections.insert(peer, connection);
        self.owed.push(peer);
        Ok(())
    }

    pub fn close(&mut self, mail: &mut Mail, peer: PeerId) {
        let Some(connection) = self.connections.remove(peer) else {
            return;
        };
        if let Some((session, _)) = connection.theirs {
            self.by_session.remove(&session);
        }
        let Some(to) = connection.destination else {
            return;
        };
        let has_exited = (connection.ending.as_ref()).is_some_and(|l| l.kind == LossKind::Exited);
        let header = match (connection.hello, connection.theirs) {
            _ if has_exited => None,
            (None, _) => Some(connection.sequence.header(connection.session, class::BYE)),
            (Some(_), theirs) => theirs.map(|(session, _)| refusal(session)),
        };
        match header {
            Some(header) => self.say_last(to, header, connection.ending.is_none()),
            None => mail.release(to),
        }
    }

    fn say_last(&mut self, to: Destination, header: Header, is_news: bool) {
        self.farewells.push(Farewell {
            to,
            header: Some(header),
            since: None,
            is_news,
        });
    }

    /// Takes in one message.
    #[inline]
    pub fn accept(&mut self, message: Payload<'_>, sink: &mut impl Sink) {
        match message.read::<Header>() {
            Some((header, payload)) => self.route(header, payload, sink),
            None => self.rejected += u64::from(!message.is_empty()),
        }
    }

    #[inline]
    fn route(&mut self, header: Header, payload: Payload<'_>, sink: &mut impl Sink) {
        let peer = self.by_session.get(&header.session.get()).copied();
        let Some((peer, Some(connection))) = peer.map(|at| (at, self.connections.get_mut(at)))
        else {
            return self.accept_stranger(header, payload);
        };
        let owed_before = connection.sequence.owes_ack_now();
        match connection.sequence.accept(peer, header, payload, sink) {
            // A gap that never closes must count as silence.
            Ok(in_order) => connection.was_heard |= in_order,
            Err(loss) => return self.end(peer, loss, sink),
        }
        connection.is_asking &= header.class != class::ACK;
        if connection.sequence.is_over() {
            self.end(peer, Loss::exited(), sink);
        } else if connection.sequence.owes_ack_now() && !owed_before {
            self.owed.push(peer);
        }
    }

    /// Reports a peer's loss, once. Nothing more is taken from it.
    #[cold]
    pub fn end(&mut self, peer: PeerId, loss: Loss, sink: &mut impl Sink) {
        if let Some(connection) = self.connections.get_mut(peer)
            && !std::mem::replace(&mut connection.is_reported, true)
        {
            if let Some((session, _)) = connection.theirs {
                self.by_session.remove(&session);
            }
            connection.ending = Some(loss.clone());
            sink.lost(peer, loss);
        }
    }

    #[cold]
    fn accept_stranger(&mut self, header: Header, payload: Payload<'_>) {
        match (header.class, payload.read::<Hello>()) {
            (class::HELLO, Some((hello, _))) if hello.secret == self.setup.identity.secret => {
                self.arrivals.push((header.session.get(), hello));
            }
            (class::REFUSED, _) => {
                if let Some(connection) = self.with_session(header.word.get()) {
                    let why = "it is closing, or takes no more peers";
                    connection.ending = Some(Loss::new(LossKind::Refused, why));
                }
            }
            (class::FRAME | class::ACK | class::PING | class::BYE, _) => {
                if self.strays.len() == MAX_STRAYS {
                    self.strays.pop_front();
                    self.rejected += 1;
                }
                let mut copy = Vec::new();
                payload.append_to(&mut copy);
                self.strays.push_back((header, copy, None));
            }
            _ => self.rejected += 1,
        }
    }

    fn with_session(&mut self, own: u64) -> Option<&mut Connection> {
        let mut connections = self.connections.iter_mut().map(|(_, other)| other);
        connections.find(|connection| connection.session == own)
    }

    #[cold]
    pub fn send_failed(&mut self, domain: &Domain, session: u64, error: c_int) {
        if let Some(connection) = self.with_session(session) {
            connection.failed(domain, error);
        }
    }

    #[inline]
    pub fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    #[cold]
    pub fn admit_arrivals(&mut self, mail: &mut Mail, sink: &mut impl Sink) {
        for (session, hello) in std::mem::take(&mut self.arrivals) {
            self.admit(mail, session, hello, sink);
        }
    }

    fn admit(&mut self, mail: &mut Mail, session: u64, hello: Hello, sink: &mut impl Sink) {
        let Ok(address) = Address::from_bytes(&hello.address) else {
            self.rejected += 1;
            return;
        };
        let id = address.identity().id;
        let known =
            (self.connections.iter_mut()).find(|(_, connection)| connection.identity.id == id);
        let peer = match (known, hello.answers.get()) {
            (Some((peer, ours)), answers)
                if ours.theirs.is_none() && [0, ours.session].contains(&answers) =>
            {
                Some(peer).filter(|_| !ours.is_reported)
            }
            // It has begun anew, so the old connection must go first.
            (Some((peer, _)), 0) => {
                self.end(peer, Loss::exited(), sink);
                self.arrivals.push((session, hello));
                None
            }
            (None, 0) => self.admit_new(mail, session, &address, sink),
            // It answers a connection that we have ended since.
            _ => None,
        };
        let Some((peer, Some(connection))) = peer.map(|at| (at, self.connections.get_mut(at)))
        else {
            return;
        };
        connection.theirs = Some((session, hello.ledger));
        connection.was_heard = true;
        self.by_session.insert(session, peer);
        self.make_headroom(&address);
        for (header, payload, since) in std::mem::take(&mut self.strays) {
            if header.session == session {
                self.route(header, payload[..].into(), sink);
            } else {
                self.strays.push_back((header, payload, since));
            }
        }
    }

    /// A hello shows that the socket which will bring the peer's frames exists.
    fn make_headroom(&self, address: &Address) {
        let spec = self.setup.spec;
        if let Some(bytes) = spec.limit("socket_room")
            && let Some((own, theirs)) =
                (self.own.locator(spec.wire_id)).zip(address.locator(spec.wire_id))
            && let Err(error) = headroom::make(own, theirs, bytes)
        {
            tracing::warn!(%error, "cannot list /proc/self/fd; heavy traffic over {} may stall", spec.name);
        }
    }

    fn admit_new(
        &mut self,
        mail: &mut Mail,
        session: u64,
        address: &Address,
        sink: &mut impl Sink,
    ) -> Option<PeerId> {
        let Some(peer) = sink.admit(address) else {
            if let Ok(Some(to)) = self.resolve(mail, address) {
                self.say_last(to, refusal(session), true);
            }
            return None;
        };
        if let Err(loss) = self.open(mail, peer, address) {
            sink.lost(peer, loss);
        }
        self.connections.get_mut(peer)?.hello.as_mut()?.answers = session.into();
        Some(peer)
    }

    #[inline]
    pub fn owes(&self) -> bool {
        !self.owed.is_empty() || !self.farewells.is_empty()
    }

    /// Whether a peer has yet to be told that its connection is over.
    pub fn has_news(&self) -> bool {
        self.farewells.iter().any(|farewell| farewell.is_news)
    }

    /// Sends the goodbyes, hellos and acknowledgements that are due, as far as there is room.
    pub fn pay(&mut self, domain: &Domain, mail: &mut Mail) {
        self.farewells.retain_mut(|Farewell { to, header, .. }| {
            header.take_if(|header| mail.send(domain, *to, *header, EMPTY) != Err(FI_EAGAIN));
            let is_done = header.is_none() && mail.under_way(*to) == 0;
            if is_done {
                mail.release(*to);
            }
            !is_done
        });
        self.owed.retain(|peer| {
            self.connections.get_mut(*peer).is_some_and(|connection| {
                let sent = match connection.sequence.owes_ack() {
                    true => connection.send(domain, mail, class::ACK, EMPTY),
                    false => connection.greet(domain, mail),
                };
                sent.is_err() && connection.ending.is_none()
            })
        });
    }

    /// Drops the stray messages and the goodbyes that have waited too long.
    pub fn tidy(&mut self, mail: &mut Mail, now: Duration) {
        let is_old = |since: &mut Option<Duration>| now > *since.get_or_insert(now) + KEEP;
        if self.arrivals.is_empty() {
            self.strays.retain_mut(|(_, _, since)| !is_old(since));
        }
        for farewell in self
            .farewells
            .extract_if(.., |last| is_old(&mut last.since))
        {
            mail.release(farewell.to);
        }
    }
}

fn refusal(session: u64) -> Header {
    Header {
        class: class::REFUSED,
        word: session.into(),
        ..Header::default()
    }
}

/// Whether a `sockaddr` without its trailing zeros is a loopback address.
fn is_loopback(name: &[u8]) -> bool {
    let family = name.first_chunk().map(|bytes| u16::from_ne_bytes(*bytes));
    match family.map(c_int::from) {
        Some(libc::AF_INET) => name.get(4) == Some(&127),
        Some(libc::AF_INET6) => name.get(8..24) == Some(&1u128.to_be_bytes()),
        _ => false,
    }
}
