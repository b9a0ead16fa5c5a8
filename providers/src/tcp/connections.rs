//! Making and ending connections.

use tautline_transport::os::{Socket, Verdict, coarse_now};
use tautline_transport::{Address, Loss, PeerId, Sink, ip};
use zerocopy::{FromBytes, IntoBytes};

use super::Tcp;
use super::connection::Connection;
use super::spec::{Header, Hello, Marker};

/// Enough reads to empty any socket buffer, yet a bound on a peer that keeps sending.
const FINAL_READS: usize = 1 << 14;

/// A connection whose hello has been heard.
#[derive(Debug)]
pub(super) struct Arrival {
    socket: Socket,
    address: Address,
    call: u64,
}

impl Tcp {
    pub(super) fn dial(&mut self, peer: PeerId, to: &Address, own: &Address) -> Result<(), Loss> {
        let at = ip::destination(to, &self.setup)?;
        self.calls += 1;
        let hello = Hello::new()
            .with_call(self.calls)
            .with_secret(to.identity().secret)
            .with_address(own.to_bytes());
        let connection = Connection::new(at.ip().is_loopback());
        let connection = self.connections.insert(peer, connection);
        connection.dial(peer, at, hello, &self.setup, &mut self.watch);
        Ok(())
    }

    #[cold]
    pub(super) fn answer_door(&mut self, sink: &mut impl Sink) {
        let secret = self.setup.identity.secret;
        let (accepted, short) = self.door.answer(coarse_now(), |socket, heard| {
            match socket.gather(heard, Hello::SIZE) {
                Ok(true) => {}
                Ok(false) => return Verdict::Wait,
                Err(_) => return Verdict::Reject,
            }
            let hello = Hello::read_from_bytes(heard)
                .ok()
                .filter(|hello| hello.secret() == secret);
            let caller =
                |hello: Hello| Some((Address::from_bytes(hello.address()).ok()?, hello.call()));
            match hello.and_then(caller) {
                Some(caller) => Verdict::Accept(caller),
                None => {
                    refuse(socket);
                    Verdict::Reject
                }
            }
        });
        let accepted = accepted
            .into_iter()
            .map(|(socket, (address, call))| Arrival {
                socket,
                address,
                call,
            });
        for arrival in std::mem::take(&mut self.arrivals)
            .into_iter()
            .chain(accepted)
        {
            self.admit(arrival, sink);
        }
        if let Some(why) = short {
            sink.starved(why);
        }
    }

    fn admit(&mut self, arrival: Arrival, sink: &mut impl Sink) {
        let Some(peer) = sink.admit(&arrival.address) else {
            return refuse(&arrival.socket);
        };
        // A welcome may be waiting on our own call, and would make this a later conversation.
        self.read(peer, sink);
        let (ours, theirs) = (self.setup.identity, arrival.address.identity());
        let connection = match self.connections.get_mut(peer) {
            Some(connection) => connection,
            None => self
                .connections
                .insert(peer, Connection::new(ours.host == theirs.host)),
        };
        if connection.expects_call() {
            connection.answer(
                peer,
                arrival.socket,
                arrival.call,
                ours.id < theirs.id,
                &mut self.watch,
            );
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
        // A peer that has gone may have left a connection, and so frames, at the door.
        self.answer_door(sink);
        for peer in self.ended.clone() {
            let _ = (0..FINAL_READS).all(|_| self.read(peer, sink));
            let connection = self.connections.get(peer);
            if let Some(loss) = connection.and_then(|connection| connection.ending.clone()) {
                sink.lost(peer, loss);
            }
        }
        self.ended.clear();
    }
}

fn refuse(socket: &Socket) {
    let _ = socket.send(Header::new().with_marker(Marker::REFUSED).as_bytes());
}
