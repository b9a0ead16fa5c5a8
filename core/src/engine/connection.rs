//! What an endpoint keeps for each peer that it is connected to.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use foldhash::HashMap;
use tautline_transport::connection::Liveness;
use tautline_transport::{Access, Frame, Loss, RemoteKey, Route};

use super::extents::Extents;
use super::ops::OpId;
use super::stream::{Inflow, Outflow};
use super::wire::{self, FIRST_CREDIT, MAX_EAGER};
use crate::Denial;

/// Credit goes back in this many parts of the whole.
const CREDIT_RETURNS: usize = 8;

/// The route's sizes, kept within what the protocol can work with.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sizes {
    /// The longest message that one frame holds beside its immediate data.
    pub whole: usize,
    /// The most bytes that may follow any head.
    pub after_head: usize,
    pub stream_frame: usize,
    pub eager: usize,
    pub copy: usize,
}

impl From<&Route> for Sizes {
    fn from(route: &Route) -> Self {
        Self::new(
            route.max_frame,
            route.max_stream_frame,
            route.max_eager,
            route.max_copy,
        )
    }
}

impl Sizes {
    pub fn new(frame: usize, stream_frame: usize, eager: usize, copy: usize) -> Self {
        let frame = frame.clamp(Frame::MIN_CAPACITY, MAX_EAGER);
        let whole = frame - size_of::<u64>();
        Self {
            whole,
            after_head: frame - size_of::<wire::Request>(),
            stream_frame: stream_frame.max(1),
            eager: eager.clamp(whole, MAX_EAGER),
            copy: copy.max(1),
        }
    }
}

/// A frame that needs no credit.
#[derive(Clone, Copy, Debug)]
pub(super) enum Control {
    Bare {
        kind: u8,
        word: u64,
    },
    Cts {
        theirs: u64,
        cts: wire::Cts,
        into: Option<RemoteKey>,
    },
    Written {
        theirs: u64,
        len: usize,
    },
    /// One of this endpoint's further addresses, by its number.
    Path(usize),
    /// `key` names a window that the peer could reach directly from now on.
    Reply {
        theirs: u64,
        outcome: Result<u64, Denial>,
        key: Option<u64>,
    },
}

/// Whether a lack of credit means that the peer is full. More may be on its way, and a message that
/// went by rendezvous in haste would wait for its receive although the peer has room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Shortage {
    #[default]
    Unchecked,
    /// A ping is out. The peer returns what it owes before it answers.
    Checking,
    /// Credit came meanwhile, so the answer will prove nothing.
    Relieved,
    Real,
}

/// A peer's window that the link can reach directly.
#[derive(Clone, Copy, Debug)]
pub(super) struct KnownWindow {
    pub remote: RemoteKey,
    pub len: u64,
    pub access: Access,
}

#[derive(Debug, Default)]
pub(super) struct Connection {
    pub credit: usize,
    pub shortage: Shortage,
    /// What `credit` would be without the messages that the link may still hold.
    pub settled_credit: usize,
    /// Credit to give back, and how much of it is worth a frame.
    pub owed: usize,
    pub credit_threshold: usize,
    pub liveness: Liveness,
    pub attended: bool,
    /// The cost of its unexpected messages.
    pub unexpected: usize,
    pub sizes: Sizes,
    pub provider: &'static str,
    pub control: VecDeque<Control>,
    pub outbox: VecDeque<OpId>,
    pub requests: VecDeque<OpId>,
    pub unanswered: usize,
    /// Receives that have matched an RTS and have yet to act on it.
    pub matched: VecDeque<OpId>,
    /// Operations with a one-sided copy to start.
    pub copies: VecDeque<OpId>,
    /// One stream runs each way at a time, so stream frames need no name.
    pub inflow: Option<Inflow>,
    pub outflow: Option<Outflow>,
    /// Streams that the peer has asked for.
    pub asked: VecDeque<Outflow>,
    /// Whether the last stream was asked for, so that our own come next.
    pub own_turn: bool,
    /// Sends and one-sided operations that are not over.
    pub unflushed: usize,
    pub windows: HashMap<u64, KnownWindow>,
    /// The atomic that the link is performing. Later ones wait for it, since it may yet need frames.
    pub direct_atomic: Option<OpId>,
    /// Where the put that is arriving goes, if it has several pieces.
    pub put_list: Extents,
    /// The same for each such get in `asked` or `outflow`, oldest first.
    pub get_lists: VecDeque<Extents>,
    pub awaited: bool,
    /// What `awaited` was at the last check. Silence counts only between two checks that both had it.
    pub was_awaited: bool,
    pub pong_due: bool,
    pub ponged: bool,
    /// Set once it is lost. Its frames are ignored from then on.
    pub failure: Option<Loss>,
}

impl Connection {
    pub fn new(credit_limit: usize) -> Box<Self> {
        Box::new(Self {
            credit: FIRST_CREDIT,
            settled_credit: FIRST_CREDIT,
            owed: credit_limit - FIRST_CREDIT,
            credit_threshold: credit_limit / CREDIT_RETURNS,
            ..Self::default()
        })
    }

    /// Adds to the credit that goes back. True if that is now worth a frame.
    #[inline(always)]
    pub fn owe(&mut self, cost: usize) -> bool {
        self.owed += cost;
        self.owed >= self.credit_threshold
    }

    pub fn say(&mut self, kind: u8, word: u64) {
        self.control.push_back(Control::Bare { kind, word });
    }

    pub fn credited(&mut self, credit: usize) {
        let credit = credit.min(usize::MAX - self.settled_credit);
        self.credit += credit;
        self.settled_credit += credit;
        self.shortage = match self.shortage {
            Shortage::Checking | Shortage::Relieved => Shortage::Relieved,
            Shortage::Unchecked | Shortage::Real => Shortage::Unchecked,
        };
    }

    pub fn heard_pong(&mut self) {
        self.ponged = true;
        self.shortage = match self.shortage {
            Shortage::Checking | Shortage::Real => Shortage::Real,
            Shortage::Unchecked | Shortage::Relieved => Shortage::Unchecked,
        };
    }

    /// Whether a stream that the peer did not ask for may start now.
    pub fn may_start_stream(&self) -> bool {
        self.outflow.is_none() && (self.asked.is_empty() || self.own_turn)
    }

    /// Whether a message goes in one frame that needs no answer.
    #[inline(always)]
    pub fn sends_whole(&self, label: crate::Label, len: usize) -> bool {
        len <= self.sizes.whole && label.level == crate::Level::Local
    }

    /// Whether a message of `len` bytes may be sent before it is asked for.
    #[inline(always)]
    pub fn affords(&self, len: usize) -> bool {
        let reserve = if len <= wire::SMALL {
            0
        } else {
            wire::RESERVED_CREDIT
        };
        self.credit >= len + wire::MESSAGE_COST + reserve
    }
}
