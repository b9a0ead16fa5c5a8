//! Making, watching and ending connections.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use rustix::process::{PidfdFlags, pidfd_open};
use tautline_transport::connection::{Outcome, StateMachine};
use tautline_transport::os::{Interest, Poller, Socket, Verdict, is_readable};
use tautline_transport::{Address, Loss, LossKind, PeerId, Sink};

use super::Shm;
use super::baton::Baton;
use super::handshake::{self, Arrival, Heard};
use super::link::{Link, drain_wake_ups};
use super::spec::PrivateData;
use super::spec::limits::{MAX_PEERS, WIDE_SLOTS};

/// Enough rounds of reading to empty any lanes that a peer can leave behind.
const FINAL_DRAINS: usize = 4 * WIDE_SLOTS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Token {
    Door,
    Parting,
    Socket(PeerId),
    Process(PeerId),
}

impl From<Token> for u64 {
    fn from(token: Token) -> u64 {
        match token {
            Token::Door => 0,
            Token::Parting => 1,
            Token::Socket(peer) => 2 | u64::from(peer.0) << 2,
            Token::Process(peer) => 3 | u64::from(peer.0) << 2,
        }
    }
}

impl From<u64> for Token {
    fn from(bits: u64) -> Token {
        let peer = PeerId((bits >> 2) as u32);
        [
            Token::Door,
            Token::Parting,
            Token::Socket(peer),
            Token::Process(peer),
        ][bits as usize & 3]
    }
}

impl Shm {
    pub(super) fn dial(&mut self, peer: PeerId, to: &Address, own: &Address) -> Result<(), Loss> {
        let state = self.manager.connect(to, own);
        self.seat(peer, state)?;
        self.greet_all();
        Ok(())
    }

    fn seat(&mut self, peer: PeerId, state: StateMachine) -> Result<(), Loss> {
        if self.seats.len() == MAX_PEERS {
            let why = format!("shm serves at most {MAX_PEERS} peers an endpoint; disconnect some");
            return Err(Loss::new(LossKind::Limit, why));
        }
        let hosts = self.setup.identity.id < state.peer_id();
        let baton = hosts.then(|| Baton::host(&self.file, self.seats.vacant_key()));
        let baton =
            (baton.transpose()).map_err(|error| Loss::os("mapping memory for it", error))?;
        let seat = self.seats.insert(Some(peer));
        self.links
            .insert(peer, Link::new(&self.segment, seat, baton, state));
        self.ungreeted.push(peer);
        Ok(())
    }

    /// Sends the hellos that are owed, as far as the kernel has room for them now.
    fn greet_all(&mut self) {
        self.ungreeted.retain(|&peer| {
            let Some(link) = self.links.get_mut(peer) else {
                return false;
            };
            if link.state.is_over() {
                return true;
            }
            let private = PrivateData::new()
                .with_seat(link.seat as u16)
                .with_sleeps(self.setup.sleeps);
            let (id, files, mut dialled) =
                (link.state.peer_id(), [self.file.as_fd(), self.heap], None);
            let said = link.state.transmit(&self.manager, Duration::ZERO, |hello| {
                let socket = match link.sockets.first() {
                    Some(socket) => socket,
                    None => dialled.insert(handshake::dial(id)?),
                };
                handshake::say(socket, &hello.with_private(private), files)
            });
            match said {
                Ok(_) => {
                    link.has_greeted = true;
                    if let Some(socket) = dialled {
                        watch(&self.poller, peer, link, socket);
                    }
                    return false;
                }
                // The listener's queue is full, or too many descriptors are on their way.
                Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => {}
                Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => {
                    link.end(Loss::exited())
                }
                Err(Errno::ACCESS) => {
                    let why = "it belongs to another user; exclude shm with TAUTLINE_PROVIDER=^shm";
                    link.end(Loss::new(LossKind::Refused, why));
                }
                Err(errno) => link.end(Loss::os("connecting to it", errno)),
            }
            true
        });
    }

    pub(super) fn tend_connections(&mut self, now: Duration, sink: &mut impl Sink) {
        let mut knocked = self.door.retry_after().is_some();
        for token in self.poller.wait(Duration::ZERO) {
            match token.into() {
                Token::Door => knocked = true,
                Token::Parting => self.free_parted(),
                Token::Socket(peer) => {
                    if let Some(link) = self.links.get_mut(peer) {
                        link.read_sockets(&self.manager);
                    }
                }
                Token::Process(peer) => {
                    if let Some(link) = self.links.get_mut(peer) {
                        link.read_sockets(&self.manager);
                        link.end(Loss::exited());
                    }
                }
            }
        }
        self.greet_all();
        let ended = self
            .links
            .iter_mut()
            .filter(|(_, link)| link.state.is_over());
        let ended: Vec<PeerId> = ended.map(|(peer, _)| peer).collect();
        // A peer that has gone may have left a connection, and so frames, at the door.
        if knocked || !ended.is_empty() {
            self.answer_door(now, sink);
        }
        for arrival in std::mem::take(&mut self.arrivals) {
            self.admit(arrival, sink);
        }
        for peer in ended {
            let Some(link) = self.links.get_mut(peer) else {
                continue;
            };
            let _ = (0..FINAL_DRAINS).all(|_| link.drain(peer, &self.segment, sink));
            if let Some(loss) = link.state.report() {
                sink.lost(peer, loss);
            }
        }
    }

    fn answer_door(&mut self, now: Duration, sink: &mut impl Sink) {
        let (accepted, short) = self
            .door
            .answer(now, |socket, _| match handshake::hear(socket) {
                Heard::Nothing => Verdict::Wait,
                Heard::Short(errno) => Verdict::Short(errno),
                Heard::Hello(introduction) => {
                    let caller = self
                        .manager
                        .caller(&introduction.hello)
                        .filter(|_| introduction.files.is_some());
                    let Some(address) = caller else {
                        handshake::refuse(socket, &introduction.hello);
                        return Verdict::Reject;
                    };
                    Verdict::Accept((address, introduction))
                }
                Heard::Closed | Heard::Garbage => Verdict::Reject,
            });
        for (socket, (address, introduction)) in accepted {
            self.arrivals.push(Arrival {
                socket,
                address,
                introduction,
            });
        }
        if let Some(why) = short {
            sink.starved(why);
        }
    }

    fn admit(&mut self, arrival: Arrival, sink: &mut impl Sink) {
        let Some(peer) = sink.admit(&arrival.address) else {
            return handshake::refuse(&arrival.socket, &arrival.introduction.hello);
        };
        if self.links.get(peer).is_none()
            && let state = self.manager.accept(&arrival.address)
            && let Err(loss) = self.seat(peer, state)
        {
            handshake::refuse(&arrival.socket, &arrival.introduction.hello);
            return sink.lost(peer, loss);
        }
        let Some(link) = self.links.get_mut(peer) else {
            return;
        };
        link.read_sockets(&self.manager);
        if link
            .state
            .receive(&self.manager, &arrival.introduction.hello)
            != Outcome::Paired
        {
            return link.successors.push(arrival);
        }
        link.meet(arrival.introduction);
        watch(&self.poller, peer, link, arrival.socket);
        self.greet_all();
    }

    /// Lanes and blocks stay the peer's until it has closed its sockets, or it could read frames
    /// meant for their next holder.
    pub(super) fn part_from(&mut self, peer: PeerId) {
        let Some(mut link) = self.links.remove(peer) else {
            return;
        };
        self.hot.retain(|other| *other != peer);
        self.ungreeted.retain(|other| *other != peer);
        self.seats[link.seat] = None;
        self.arrivals.append(&mut link.successors);
        link.far = None;
        for socket in &link.sockets {
            let _ = shutdown(socket, Shutdown::Write);
            self.poller
                .change(socket, Token::Parting.into(), Interest::Read);
        }
        if let Some(process) = &link.process {
            self.poller
                .change(process, Token::Parting.into(), Interest::Read);
        }
        self.parting.push(link);
        self.free_parted();
    }

    fn free_parted(&mut self) {
        self.parting.retain_mut(|link| {
            let exited = link.process.as_ref().is_some_and(is_readable);
            let closed = |socket: &mut Socket| exited || drain_wake_ups(socket).is_err();
            for socket in link.sockets.extract_if(.., closed) {
                self.poller.remove(socket);
            }
            if link.sockets.is_empty() {
                link.process
                    .iter()
                    .for_each(|process| self.poller.remove(process));
                link.outbound.return_to(&mut self.stock);
                self.seats.remove(link.seat);
            }
            !link.sockets.is_empty()
        });
    }
}

fn watch(poller: &Poller, peer: PeerId, link: &mut Link, socket: Socket) {
    if let Err(error) = poller.add(&socket, Token::Socket(peer).into(), Interest::Read) {
        link.end(Loss::os("watching its socket", error));
    }
    // Without a process descriptor, the socket alone reports the end.
    if link.process.is_none()
        && let Ok(Some(pid)) = handshake::process_of_same_user(&socket)
    {
        match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(process) => {
                let added = poller.add(&process, Token::Process(peer).into(), Interest::Read);
                link.process = added.ok().map(|()| process);
            }
            Err(Errno::SRCH) => link.end(Loss::exited()),
            Err(_) => {}
        }
    }
    link.sockets.push(socket);
}
