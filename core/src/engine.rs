//! The protocol: everything between the public calls and a transport, with no waiting.
//!
//! A message that fits one frame is sent whole. One up to the route's eager limit is streamed at
//! once, against credit. A longer one goes by rendezvous, once a receive has matched it.
//! [`State`] takes what arrives and cannot send, so replies queue on the peer's connection until
//! [`Engine::serve`] runs.

mod arrivals;
mod budget;
mod cancellation;
mod completion;
mod connection;
mod control;
mod copies;
mod delivery;
mod extents;
mod figures;
#[cfg(feature = "cuda")]
mod gpu;
mod holding;
mod inflow;
mod keeping;
mod known_windows;
mod lifecycle;
mod loopback;
mod memory;
mod ops;
mod outflow;
mod overflow;
mod peers;
mod receives;
mod rematching;
mod replies;
mod requests;
mod sends;
mod silence;
mod sink;
mod stalls;
mod state;
mod stream;
mod unexpected;
mod unreported;
mod window_table;
mod windows;
mod wire;

use std::time::Duration;

use tautline_transport::{Address, Arm, Frame, PeerId, Transport};

pub(crate) use self::budget::Limits;
use self::loopback::Loopback;
pub(crate) use self::memory::{Lent, View};
pub(crate) use self::ops::{Op, OpId, Reporting, STALE_TICKET, Task};
pub(crate) use self::peers::{OWN, OWN_ROUTE};
pub(crate) use self::stalls::LONG_STALL;
pub(crate) use self::state::{Blocked, State};
pub(crate) use self::unexpected::UnexpectedId;
pub(crate) use self::wire::FIRST_CREDIT;

/// The least time between two reviews.
const REVIEW_GAP: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(crate) struct Engine<T> {
    /// It comes first, so that it lets go of the buffers in `state` before they are freed.
    pub link: T,
    pub state: State,
    loopback: Loopback,
    /// Where short pieces of a stream are joined.
    gathered: Vec<u8>,
    /// Whether frames may wait in the link for a later flush.
    pub batching: bool,
    serving: Vec<PeerId>,
}

impl<T: Transport> Engine<T> {
    pub fn new(link: T, addresses: &[Address], limits: Limits) -> Self {
        Self {
            link,
            state: State::new(addresses, limits),
            loopback: Loopback::default(),
            gathered: Vec::new(),
            batching: false,
            serving: Vec::new(),
        }
    }

    /// Looks at the sends and receives that are waiting, and says how soon to do so again.
    pub fn review(&mut self, now: Duration) -> Arm {
        let state = &mut self.state;
        let attended = state.attention.len();
        state.unpack();
        state.store.give_back();
        if now >= state.next_review {
            state.next_review = now + REVIEW_GAP;
            state.undescribed.clear();
            state.review_senders(now);
            state.time_bound(now);
        }
        if state.rematch_lagging(now) || state.attention.len() > attended {
            self.serve();
            return Arm::Ready;
        }
        let due = state
            .next_question()
            .into_iter()
            .chain(state.next_lag(now))
            .min();
        let time = due.map(|due| due.max(state.next_review) - now);
        #[cfg(feature = "cuda")]
        let time = state.gpus.next_look().or(time);
        Arm::Sleep(time)
    }

    /// One round of receiving and replying. True if anything moved.
    #[inline(always)]
    pub fn turn(&mut self) -> bool {
        let moved = self.link.poll(&mut self.state);
        if self.state.attention.is_empty() {
            return moved;
        }
        std::hint::cold_path();
        self.serve() | moved
    }

    /// As [`Engine::turn`], for the peer that was heard last. True if the link waited for that.
    #[inline(always)]
    pub fn turn_hot(&mut self, spins: u32) -> bool {
        if self.batching || !self.state.attention.is_empty() {
            return false;
        }
        let has_looked = self.link.poll_hot(spins, &mut self.state);
        if !self.state.attention.is_empty() {
            std::hint::cold_path();
            self.serve();
        }
        has_looked
    }

    /// Does what is waiting for each peer, as far as the link has room. True if anything moved.
    #[inline(never)]
    pub fn serve(&mut self) -> bool {
        let mut moved = false;
        std::mem::swap(&mut self.serving, &mut self.state.attention);
        for at in 0..self.serving.len() {
            let peer = self.serving[at];
            if let Some(connection) = self.state.peers.connection(peer) {
                connection.attended = false;
                moved |= self.serve_peer(peer);
            }
        }
        self.serving.clear();
        moved |= self.deregister_finished();
        self.link.flush();
        self.state.services += u64::from(moved);
        moved
    }

    fn serve_peer(&mut self, peer: PeerId) -> bool {
        if self.tear_down_if_failed(peer) {
            return true;
        }
        self.learn_sizes(peer);
        self.plan_matched(peer);
        let mut pass = Pass::default();
        self.send_control(peer, &mut pass);
        if peer != OWN
            && !pass.link_full
            && self
                .state
                .peers
                .connection(peer)
                .is_some_and(|with| !with.has_transfers())
        {
            return pass.moved;
        }
        self.send_outbox(peer, &mut pass);
        self.send_requests(peer, &mut pass);
        self.send_streams(peer, &mut pass);
        self.make_copies(peer, &mut pass);
        if peer == OWN {
            pass.moved |= self.loopback.deliver(&mut self.state);
            #[cfg(feature = "cuda")]
            if self.state.gpus.is_busy() {
                pass.moved |= self.state.serve_gpus();
                self.state.attend(OWN);
            }
        }
        // A step that moved may have unblocked an earlier one.
        if pass.moved || pass.link_full {
            self.state.attend(peer);
        }
        pass.moved
    }

    /// Serves one peer without waiting for the next turn.
    fn serve_now(&mut self, peer: PeerId) {
        self.serve_peer(peer);
        self.flush_unless_batching();
    }

    fn flush_unless_batching(&mut self) {
        if !self.batching {
            self.link.flush();
        }
    }

    /// Hands a frame to the link, or to this endpoint itself. False if there is no room.
    fn emit(&mut self, to: PeerId, frame: Frame<'_>, pass: &mut Pass) -> bool {
        // The receiver should start on one piece of a stream while the next is being written.
        let more = frame.kind != Frame::STREAM && frame.body.len() < wire::SMALL;
        let sent = match to {
            OWN => self.loopback.push(frame),
            _ => self.link.try_send(to, frame, more).is_ok(),
        };
        pass.note(sent)
    }
}

/// How serving one peer went.
#[derive(Default)]
struct Pass {
    moved: bool,
    link_full: bool,
}

impl Pass {
    /// Notes whether the link took a frame.
    fn note(&mut self, sent: bool) -> bool {
        self.moved |= sent;
        self.link_full |= !sent;
        sent
    }
}
