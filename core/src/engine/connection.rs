//! What an endpoint keeps for each peer that it is connected to.

#![forbid(unsafe_code)]

use super::known_windows::KnownWindows;
use super::ops::Task;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tautline_transport::connection::Liveness;
use tautline_transport::{Frame, Loss, RemoteKey, Route};

use super::budget::Allowance;
use super::extents::Extents;
use super::ops::OpId;
use super::stream::{Inflow, Outflow};
use super::wire::{self, FIRST_CREDIT, MAX_EAGER};
use crate::matching::Ends;
use crate::status::{Name, Process};
use crate::{Counters, Denial, Gone};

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
        let frame = frame.clamp(Frame::MIN_CAPACITY, wire::MAX_WHOLE);
        let whole = frame - size_of::<u64>();
        Self {
            whole,
            after_head: frame - wire::STREAM_HEAD,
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
        attempt: u64,
        part: wire::Part,
    },
    Backlog {
        flags: u64,
        backlog: wire::Backlog,
    },
    /// One of this endpoint's further addresses, by its number.
    Path(usize),
    About,
    /// The answer to a short get.
    Got {
        theirs: u64,
        key: u64,
        offset: u64,
        len: usize,
    },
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

/// Where a peer's rendezvous message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Offered {
    Unexpected(u32),
    Fetching(OpId),
}

/// How the sends to one peer are getting on.
#[derive(Debug, Default)]
pub(super) struct Waits {
    /// The sends that are not over.
    pub sends: usize,
    /// Whether `try_send` has lacked credit since any last came.
    pub was_refused: bool,
    /// Whether the engine's list of senders has this connection.
    pub is_listed: bool,
    /// Whether any send has got further since the last review.
    pub has_moved: bool,
    pub stall: Option<Stall>,
    /// Whether a `STALLED` awaits its answer.
    pub is_asking: bool,
    /// How often the programs have been told of a stall.
    pub reports: u32,
}

/// A time in which no send to a peer has got further.
#[derive(Debug, Default)]
pub(super) struct Stall {
    pub since: Duration,
    pub next_question: Duration,
    /// Whether the peer has said that its unreceived messages are the cause.
    pub is_held: bool,
    /// Whether we have told the peer that we are blocked and have no room for it either.
    pub has_refused: bool,
    pub is_reported: bool,
}

/// The messages between this endpoint and one peer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traffic {
    pub messages_sent: u64,
    pub bytes_sent: u64,
    /// Those that receives have matched, and not given back.
    pub messages_received: u64,
    pub bytes_received: u64,
    /// This endpoint's one-sided operations, and their bytes.
    pub written: (u64, u64),
    pub read: (u64, u64),
    pub retries: u64,
    pub fallbacks: u64,
}

#[derive(Debug, Default)]
pub(super) struct Connection {
    pub credit: usize,
    pub shortage: Shortage,
    /// What `credit` would be without the messages that the link may still hold.
    pub settled_credit: usize,
    pub allowance: Allowance,
    pub traffic: Traffic,
    pub liveness: Liveness,
    pub attended: bool,
    pub sizes: Sizes,
    /// As [`Route::has_late_writes`].
    pub has_late_writes: bool,
    pub provider: &'static str,
    pub control: VecDeque<Control>,
    /// These two may hold operations that have ended.
    pub outbox: VecDeque<OpId>,
    pub requests: VecDeque<OpId>,
    /// About how many of those there are.
    pub ended_in_queues: usize,
    pub unanswered: usize,
    /// Receives that have matched an RTS and have yet to act on it.
    pub matched: VecDeque<OpId>,
    /// Operations with a one-sided copy to start.
    pub copies: VecDeque<OpId>,
    /// One stream runs each way at a time, so stream frames need no name.
    pub inflow: Option<Inflow>,
    pub outflow: Option<Outflow>,
    /// Streams that the peer has asked for. Short and long ones take turns.
    pub asked: VecDeque<Outflow>,
    pub asked_long: VecDeque<Outflow>,
    pub long_turn: bool,
    /// Whether the last stream was asked for, so that our own come next.
    pub own_turn: bool,
    /// Whether a short message or put waits for the stream.
    pub is_stream_wanted: bool,
    /// Whether streams hold back, so that the link's backlog can clear.
    pub is_yielding: bool,
    /// The operations that are under way with it, but for receives that have no message.
    pub ops: Ends,
    /// How many of those are receives, and how many are not.
    pub incoming: usize,
    pub unflushed: usize,
    pub waits: Waits,
    /// Its rendezvous messages that are not whole yet, by its name for each.
    pub offers: HashMap<u64, Offered>,
    /// Whether any has come unexpected since they were last considered for keeping.
    pub has_new_offers: bool,
    /// Set once it has turned a message down by closing.
    pub declined: Option<Arc<Gone>>,
    pub windows: KnownWindows,
    /// Whether the provider has `rma`, and whether a window has been out of its reach even so.
    pub has_rma: bool,
    pub has_served_windows: bool,
    /// The atomic that the link is performing. Later ones wait for it, since it may yet need frames.
    pub direct_atomic: Option<OpId>,
    /// Where the put that is arriving goes, if it has several pieces.
    pub put_list: Extents,
    /// The same for each such get in `asked` or `outflow`, oldest first.
    pub get_lists: VecDeque<Extents>,
    /// Whether a call has waited for it since the last audit.
    pub awaited: bool,
    /// Whether its silence is being timed.
    pub is_timed: bool,
    pub pong_due: bool,
    pub ponged: bool,
    /// Set once it is lost. Its frames are ignored from then on.
    pub failure: Option<Loss>,
    /// What it is to be told of the reason, if this endpoint has one.
    pub farewell: Option<u64>,
    /// Whether the program has never heard of it, as it was turned away at once.
    pub is_stranger: bool,
    /// Who it has said that it is.
    pub process: Process,
    pub device: Name,
    #[cfg(feature = "cuda")]
    pub gpu: super::gpu::state::WithPeer,
}

impl Connection {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            credit: FIRST_CREDIT,
            settled_credit: FIRST_CREDIT,
            ..Self::default()
        })
    }

    /// Notes what carries its traffic.
    pub fn describe(&mut self, route: &Route) {
        (self.provider, self.device) = (route.spec.name, Name::new(&route.device));
        self.has_late_writes = route.has_late_writes;
        self.has_rma = route.spec.caps.contains(tautline_transport::Caps::RMA);
    }

    /// Counts a message of `len` bytes as sent, `unasked` of them against credit.
    #[inline(always)]
    pub fn charge(&mut self, len: usize, unasked: usize, counters: &mut Counters) {
        self.credit -= unasked + wire::MESSAGE_COST;
        self.traffic.messages_sent += 1;
        self.traffic.bytes_sent += len as u64;
        counters.messages_sent += 1;
        counters.bytes_sent += len as u64;
    }

    #[inline(always)]
    pub fn count_request(&mut self, task: Task, len: usize, counters: &mut Counters) {
        let flow = match task {
            Task::Get => &mut self.traffic.read,
            _ => &mut self.traffic.written,
        };
        *flow = (flow.0 + 1, flow.1 + len as u64);
        counters.one_sided += 1;
    }

    /// Whether it stands, and its route is known.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.failure.is_none() && !self.provider.is_empty()
    }

    /// True if there is any to give.
    pub fn give_credit(&mut self, credit: usize) -> bool {
        if credit > 0 {
            self.say(wire::CREDIT, credit as u64);
        }
        credit > 0
    }

    pub fn say(&mut self, kind: u8, word: u64) {
        self.control.push_back(Control::Bare { kind, word });
    }

    pub fn credited(&mut self, credit: usize) {
        let credit = credit.min(usize::MAX - self.settled_credit);
        self.credit += credit;
        self.settled_credit += credit;
        self.waits.has_moved |= std::mem::take(&mut self.waits.was_refused);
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

    /// Whether anything but control frames waits to go.
    #[inline(always)]
    pub fn has_transfers(&self) -> bool {
        !(self.outbox.is_empty() && self.requests.is_empty() && self.copies.is_empty())
            || self.outflow.is_some()
            || self.is_asked()
    }

    /// Whether a stream that the peer did not ask for may start now.
    pub fn may_start_stream(&self) -> bool {
        self.outflow.is_none() && (!self.is_asked() || self.own_turn)
    }

    #[inline]
    pub fn is_asked(&self) -> bool {
        !self.asked.is_empty() || !self.asked_long.is_empty()
    }

    pub fn ask(&mut self, flow: Outflow) {
        match flow.is_long() {
            true => self.asked_long.push_back(flow),
            false => self.asked.push_back(flow),
        }
    }

    /// The queue that the next stream comes from.
    pub fn next_asked(&mut self) -> &mut VecDeque<Outflow> {
        match self.asked.is_empty() || (self.long_turn && !self.asked_long.is_empty()) {
            true => &mut self.asked_long,
            false => &mut self.asked,
        }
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
