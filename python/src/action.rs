//! What an operation is to do, and starting it.

use tautline::{Atomic, Buffer, Endpoint, Filter, Label, Message, Peer, Piece, Target, Ticket};

use crate::memory::{Location, Memory};
use crate::region::Region;

/// Which messages a receive takes.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub tag: u64,
    pub ignore: u64,
    pub source: Option<Peer>,
}

impl Wanted {
    #[inline]
    pub fn filter(self) -> Filter {
        let filter = Filter::tag(self.tag).ignoring(self.ignore);
        self.source.map_or(filter, |peer| filter.from_peer(peer))
    }

    pub fn matches(self, message: &Message) -> bool {
        (message.tag ^ self.tag) & !self.ignore == 0
            && self.source.is_none_or(|peer| peer == message.peer)
    }
}

pub struct Transfer {
    pub at: Target,
    pub pieces: Option<Vec<Piece>>,
    pub notify: Option<Label>,
}

pub enum Action {
    Send(Peer, Label),
    Receive(Wanted),
    Put(Transfer),
    Get(Transfer),
    Atomic32(Target, Atomic<u32>),
    Atomic64(Target, Atomic<u64>),
}

/// What an operation gives when it succeeds.
#[derive(Clone, Copy)]
pub enum Gives {
    /// It names the peer, whose flush reports a failure that nobody else will see.
    Nothing(Peer),
    Message(Wanted),
    Value,
}

impl Action {
    #[inline]
    pub fn gives(&self) -> Gives {
        match self {
            Self::Receive(wanted) => Gives::Message(*wanted),
            Self::Atomic32(..) | Self::Atomic64(..) => Gives::Value,
            Self::Send(to, _) => Gives::Nothing(*to),
            Self::Put(transfer) | Self::Get(transfer) => Gives::Nothing(transfer.at.peer),
        }
    }

    /// `None` for a send that is complete already.
    ///
    /// # Safety
    ///
    /// `memory` must be kept until the operation has ended, and be writable for a receive or a get.
    /// With pieces it must be a region, as for a get that notifies.
    #[inline(always)]
    pub unsafe fn start(self, endpoint: &mut Endpoint, memory: &Memory) -> Option<Ticket> {
        // SAFETY: passed on to the caller.
        Some(unsafe {
            match (self, memory.locate()) {
                (Self::Send(to, label), Location::Host(raw)) => {
                    endpoint.post_send_raw(to, label, &[raw])?
                }
                (Self::Receive(wanted), Location::Host(raw)) => {
                    endpoint.post_recv_raw(wanted.filter(), &[raw])
                }
                (Self::Put(put), Location::Host(raw)) if put.pieces.is_none() => {
                    endpoint.post_put_raw(put.at, &[raw], put.notify)
                }
                (Self::Get(get), Location::Host(raw)) if get.pieces.is_none() => {
                    endpoint.post_get_raw(get.at, &[raw])
                }
                (other, _) => other.start_on(
                    endpoint,
                    memory.region.as_ref().map_or(Buffer::Empty, Region::buffer),
                ),
            }
        })
    }

    #[inline(never)]
    fn start_on(self, endpoint: &mut Endpoint, buffer: Buffer) -> Ticket {
        match self {
            Self::Send(to, label) => endpoint.post_send(to, label, buffer),
            Self::Receive(wanted) => endpoint.post_recv(wanted.filter(), buffer),
            Self::Put(Transfer { at, pieces, notify }) => match (pieces, notify) {
                (Some(pieces), _) => endpoint.post_put_pieces(at, buffer, pieces, notify),
                (None, Some(label)) => endpoint.post_put_notify(at, buffer, label),
                (None, None) => endpoint.post_put(at, buffer),
            },
            Self::Get(Transfer { at, pieces, notify }) => match pieces {
                Some(pieces) => endpoint.post_get_pieces(at, buffer, pieces, notify),
                None => endpoint.post_get(at, buffer),
            },
            Self::Atomic32(at, operation) => endpoint.post_atomic(at, operation),
            Self::Atomic64(at, operation) => endpoint.post_atomic(at, operation),
        }
    }
}
