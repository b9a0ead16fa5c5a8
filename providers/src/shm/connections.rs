//! Making, watching and ending connections.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use tautline_transport::connection::{Hello, Outcome, StateMachine};
use tautline_transport::os::{Interest, Poller, Socket, Verdict};
use tautline_transport::{Address, Loss, LossKind, PeerId, Sink};

use super::Shm;
use super::connection::{Connection, drain_wake_ups};
use super::handshake::{self, Arrival, Heard};
use super::reply_slot::ReplySlot;
use super::spec::PrivateData;
use super::spec::limits::{MAX_PEERS, WIDE_SLOTS};
use super::token::Token;

/// Enough rounds of reading to empty any FIFOs that a peer can leave behind.
const FINAL_DRAINS: usize = 4 * WIDE_SLOTS;

impl Shm {
    pub(super) fn dial(&mut self, peer: PeerId, to: &Address, own: &Address) -> Result<(), Loss> {
        let state = self.manager.connect(to, own);
        self.add_peer(peer, state)?;
        let is_elsewhere = to.identity().host != self.setup.identity.host;
        self.peers
            .get_mut(peer)
            .into_iter()
            .for_each(|it| it.is_elsewhere = is_elsewhere);
        self.greet_all();
        // A peer that was never spoken to has left no frames, and another link may reach it.
        let state = self.peers.get_mut(peer).map(|it| &mut it.state);
        match state
            .filter(|state| state.has_failed_as(LossKind::Unreachable))
            .and_then(StateMachine::report)
        {
            Some(loss) => Err(loss),
            None => Ok(()),
        }
    }

    fn add_peer(&mut self, peer: PeerId, state: StateMachine) -> Result<(), Loss> {
        if self.peer_indexes.len() == MAX_PEERS {
            let why = format!("shm serves at most {MAX_PEERS} peers an endpoint; disconnect some");
            return Err(Loss::new(LossKind::Limit, why));
        }
        let hosts = self.setup.identity.id < state.peer_id();
        let reply_slot = hosts.then(|| ReplySlot::host(&self.file, self.peer_indexes.vacant_key()));
        let reply_slot =
            (reply_slot.transpose()).map_err(|error| Loss::os("mapping memory for it", error))?;
        let peer_index = self.peer_indexes.insert(Some(peer));
        self.peers.insert(
            peer,
            Connection::new(&self.segment, peer_index, reply_slot, state),
        );
        self.ungreeted.push(peer);
        Ok(())
    }

    /// Sends the hellos that are owed, as far as the kernel has room for them now.
    fn greet_all(&mut self) {
        self.ungreeted.retain(|&peer| {
            let Some(connection) = self.peers.get_mut(peer) else {
                return false;
            };
            if connection.state.is_over() {
                return true;
            }
            let private = PrivateData::new()
                .with_peer_index(connection.peer_index as u16)
                .with_sleeps(self.setup.sleeps);
            let (id, files, mut dialled) = (
                connection.state.peer_id(),
                [self.file.as_fd(), self.heap],
                None,
            );
            let folder = self.folder.as_ref().filter(|_| connection.is_elsewhere).map(|it| it.path.as_path());
            let said = connection
                .state
                .transmit(&self.manager, Duration::ZERO, |hello| {
                    let socket = match connection.sockets.first() {
                        Some(socket) => socket,
                        None => dialled.insert(handshake::dial(id, folder)?),
                    };
                    handshake::say(socket, &hello.with_private(private), files)
                });
            match said {
                Ok(_) => {
                    connection.has_sent_hello = true;
                    if let Some(socket) = dialled {
                        watch(&self.poller, peer, connection, socket);
                    }
                    return false;
                }
                // The listener's queue is full, or too many descriptors are on their way.
                Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => {}
                // The folder may be on a network file system.
                Err(Errno::CONNREFUSED) if folder.is_some() => {
                    let why = "its socket in the shared folder refuses, so it has ended or is on another host";
                    connection.end(Loss::new(LossKind::Unreachable, why));
                }
                Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => {
                    connection.end(Loss::exited())
                }
                Err(Errno::ACCESS | Errno::PERM) => {
                    let why = "it belongs to another user, or a security policy forbids its socket";
                    connection.end(Loss::new(LossKind::Unreachable, why));
                }
                Err(errno) => connection.end(Loss::os("connecting to it", errno)),
            }
            true
        });
    }

    pub(super) fn tend_connections(&mut self, now: Duration, sink: &mut impl Sink) {
        let mut has_callers = self.listener.retry_after().is_some();
        for token in self.poller.wait(Duration::ZERO) {
            match token.into() {
                Token::Listener => has_callers = true,
                Token::Parting => self.free_parted(),
                Token::Socket(peer) => {
                    if let Some(connection) = self.peers.get_mut(peer) {
                        connection.read_sockets(&self.manager);
                    }
                }
            }
        }
        self.greet_all();
        let ended = self
            .peers
            .iter_mut()
            .filter(|(_, connection)| connection.state.is_over());
        let ended: Vec<PeerId> = ended.map(|(peer, _)| peer).collect();
        // A peer that has gone may have left a connection, and so frames, at the listener.
        if has_callers || !ended.is_empty() {
            self.answer_listener(now, sink);
        }
        for arrival in std::mem::take(&mut self.arrivals) {
            self.admit(arrival, sink);
        }
        for peer in ended {
            let Some(connection) = self.peers.get_mut(peer) else {
                continue;
            };
            let _ = (0..FINAL_DRAINS).all(|_| connection.drain(peer, &self.segment, sink));
            if let Some(loss) = connection.state.report() {
                sink.lost(peer, loss);
            }
        }
    }

    fn answer_listener(&mut self, now: Duration, sink: &mut impl Sink) {
        let (accepted, short) =
            self.listener
                .answer(now, |socket, _| match handshake::hear(socket) {
                    Heard::Nothing => Verdict::Wait,
                    Heard::Short(errno) => Verdict::Short(errno),
                    Heard::Hello(introduction) => {
                        let caller = self
                            .manager
                            .caller(&introduction.hello)
                            .filter(|_| introduction.files.is_some());
                        let Some(address) = caller else {
                            handshake::refuse(socket, introduction.hello.denial());
                            return Verdict::Reject;
                        };
                        Verdict::Accept((address, introduction))
                    }
                    Heard::Closed | Heard::Garbage | Heard::WakeUp => Verdict::Reject,
                });
        for (socket, (address, introduction)) in accepted {
            self.arrivals.push(Arrival {
                socket: socket.withheld(),
                address,
                introduction,
            });
        }
        if let Some(why) = short {
            sink.out_of_resources(why);
        }
    }

    fn admit(&mut self, arrival: Arrival, sink: &mut impl Sink) {
        let no_room = arrival.introduction.hello.denial().map(Hello::at_limit);
        let Some(peer) = sink.admit(&arrival.address) else {
            return handshake::refuse(&arrival.socket, no_room);
        };
        if self.peers.get(peer).is_none()
            && let state = self.manager.accept(&arrival.address)
            && let Err(loss) = self.add_peer(peer, state)
        {
            handshake::refuse(&arrival.socket, no_room);
            return sink.lost(peer, loss);
        }
        let Some(connection) = self.peers.get_mut(peer) else {
            return;
        };
        connection.read_sockets(&self.manager);
        if connection
            .state
            .receive(&self.manager, &arrival.introduction.hello)
            != Outcome::Paired
        {
            return connection.successors.push(arrival);
        }
        connection.meet(arrival.introduction);
        watch(&self.poller, peer, connection, arrival.socket);
        if self.setup.identity.id > connection.state.peer_id() {
            connection.yield_call();
        }
        self.greet_all();
    }

    /// FIFOs and blocks stay the peer's until it has closed its sockets, or it could read frames
    /// meant for their next holder.
    pub(super) fn part_from(&mut self, peer: PeerId) {
        let Some(mut connection) = self.peers.remove(peer) else {
            return;
        };
        self.hot.retain(|other| *other != peer);
        self.ungreeted.retain(|other| *other != peer);
        self.peer_indexes[connection.peer_index] = None;
        self.arrivals.append(&mut connection.successors);
        connection.far = None;
        for socket in &connection.sockets {
            let _ = shutdown(socket, Shutdown::Write);
            self.poller
                .change(socket, Token::Parting.into(), Interest::Read);
        }
        self.parting.push(connection);
        self.free_parted();
    }

    fn free_parted(&mut self) {
        self.parting.retain_mut(|connection| {
            let closed = |socket: &mut Socket| drain_wake_ups(socket).is_err();
            for socket in connection.sockets.extract_if(.., closed) {
                self.poller.remove(socket);
            }
            if connection.sockets.is_empty() {
                connection.outbound.return_to(&mut self.free_list);
                self.peer_indexes.remove(connection.peer_index);
            }
            !connection.sockets.is_empty()
        });
    }
}

fn watch(poller: &Poller, peer: PeerId, connection: &mut Connection, socket: Socket) {
    if let Err(error) = poller.add(&socket, Token::Socket(peer).into(), Interest::Read) {
        connection.end(Loss::os("watching its socket", error));
    }
    connection.sockets.push(socket);
}
