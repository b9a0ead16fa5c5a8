//! What an operation is to do, and starting it.

use tautline::{Atomic, Endpoint, Filter, Label, Message, Peer, Piece, Target, Ticket};

use crate::memory::Memory;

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
        let raw = [memory.raw()];
        // SAFETY: passed on to the caller.
        Some(unsafe {
            match (self, &memory.region) {
                (Self::Send(to, label), _) => endpoint.post_send_raw(to, label, &raw)?,
                (Self::Receive(wanted), _) => endpoint.post_recv_raw(wanted.filter(), &raw),
                (
                    Self::Put(Transfer {
                        at,
                        pieces: Some(pieces),
                        notify,
                    }),
                    Some(region),
                ) => endpoint.post_put_pieces(at, region.bytes.clone(), pieces, notify),
                (
                    Self::Get(Transfer {
                        at,
                        pieces: Some(pieces),
                        notify,
                    }),
                    Some(region),
                ) => endpoint.post_get_pieces(at, region.bytes.clone(), pieces, notify),
                (Self::Put(put), _) => endpoint.post_put_raw(put.at, &raw, put.notify),
                (Self::Get(get), _) => endpoint.post_get_raw(get.at, &raw),
                (Self::Atomic32(at, operation), _) => endpoint.post_atomic(at, operation),
                (Self::Atomic64(at, operation), _) => endpoint.post_atomic(at, operation),
            }
        })
    }
}
