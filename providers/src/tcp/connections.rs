//! Making and ending connections.

use tautline_transport::connection::{Hello, Outcome};
use tautline_transport::os::{Socket, Verdict, coarse_now};
use tautline_transport::{Address, Loss, PeerId, Sink, ip};
use zerocopy::FromBytes;

use super::Tcp;
use super::connection::{Arrival, Connection};
use super::sockets;
use super::writer::in_band;

/// Enough reads to empty any socket buffer, yet a bound on a peer that keeps sending.
const FINAL_READS: usize = 1 << 14;

impl Tcp {
    pub(super) fn dial(&mut self, peer: PeerId, to: &Address, own: &Address) -> Result<(), Loss> {
        let at = ip::destination(to, &self.setup)?;
        let is_local = to.identity().host == self.setup.identity.host;
        let connection = Connection::new(self.manager.connect(to, own), is_local);
        let connection = self.connections.insert(peer, connection);
        let segment_size = self.holes.segment_size(at.ip(), self.setup.clock.coarse());
        connection.dial(at, segment_size, &self.manager);
        connection.resume(peer, &self.setup, &mut self.watch);
        connection.note_end(peer, &mut self.ended);
        Ok(())
    }

    #[cold]
    pub(super) fn answer_listener(&mut self, sink: &mut impl Sink) {
        let (accepted, short) = self.listener.answer(coarse_now(), |socket, heard| {
            match socket.gather(heard, Hello::SIZE) {
                Ok(true) => {}
                Ok(false) => return Verdict::Wait,
                Err(_) => return Verdict::Reject,
            }
            let Ok(request) = Hello::read_from_bytes(heard) else {
                return Verdict::Reject;
            };
            let Some(address) = self.manager.caller(&request) else {
                refuse(socket, request.denial());
                return Verdict::Reject;
            };
            Verdict::Accept((address, request))
        });
        let accepted = accepted
            .into_iter()
            .map(|(socket, (address, request))| Arrival {
                socket: socket.withheld(),
                address,
                request,
            });
        for arrival in std::mem::take(&mut self.arrivals)
            .into_iter()
            .chain(accepted)
        {
            self.admit(arrival, sink);
        }
        if let Some(why) = short {
            sink.out_of_resources(why);
        }
    }

    /// Takes a caller of the endpoint's server, to be admitted on the next tick.
    pub(super) fn take_over(&mut self, socket: Socket, request: &Hello) -> Option<Socket> {
        let Some(address) = self.manager.caller(request) else {
            refuse(&socket, request.denial());
            return Some(socket);
        };
        let _ = sockets::tune(&socket, self.setup.silence);
        self.arrivals.push(Arrival {
            socket: socket.withheld(),
            address,
            request: *request,
        });
        None
    }

    fn admit(&mut self, arrival: Arrival, sink: &mut impl Sink) {
        let Some(peer) = sink.admit(&arrival.address) else {
            return refuse(
                &arrival.socket,
                arrival.request.denial().map(Hello::at_limit),
            );
        };
        // An answer may be waiting on our own call, and would make this a later connection.
        self.read(peer, sink);
        let (ours, theirs) = (self.setup.identity, arrival.address.identity());
        if let Some(name) = self
            .congestion_control
            .as_ref()
            .filter(|_| ours.host != theirs.host)
        {
            let _ = rustix::net::sockopt::set_tcp_congestion(&arrival.socket, name);
        }
        let connection = match self.connections.get_mut(peer) {
            Some(connection) => connection,
            None => {
                let state = self.manager.accept(&arrival.address);
                self.connections
                    .insert(peer, Connection::new(state, ours.host == theirs.host))
            }
        };
        if connection.state.receive(&self.manager, &arrival.request) == Outcome::Paired {
            connection.answer(
                peer,
                arrival.socket,
                ours.id < theirs.id,
                &self.manager,
                &mut self.watch,
            );
            self.moving.push(peer);
            self.read(peer, sink);
        } else {
            connection.successors.push(arrival);
        }
    }

    #[cold]
    pub(super) fn report_ended(&mut self, sink: &mut impl Sink) {
        if self.ended.is_empty() {
            return;
        }
        // A peer that has gone may have left a connection, and so frames, at the listener.
        self.answer_listener(sink);
        for peer in self.ended.clone() {
            let _ = (0..FINAL_READS).all(|_| self.read(peer, sink));
            let connection = self.connections.get_mut(peer);
            if let Some(loss) = connection.and_then(|connection| connection.state.report()) {
                sink.lost(peer, loss);
            }
        }
        self.ended.clear();
    }
}

fn refuse(socket: &Socket, denial: Option<Hello>) {
    if let Some(denial) = denial {
        let _ = socket.send(&in_band(&denial));
    }
}
