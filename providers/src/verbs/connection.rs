//! What an endpoint keeps for one peer, and the sending of its frames.

use tautline_transport::connection::StateMachine;
use tautline_transport::{Address, Busy, Frame, Loss};

use super::pairs::{Pair, Pairs, refused_post};
use super::queues::WORD;
use super::spec::{End, Immediate, limits};
use super::{PathInfo, Queues, Request};
use crate::rdma::{Operation, QueuePair, Sge};

/// No queue pair has this number.
const NO_PAIR: u32 = u32::MAX;

/// A signalled request among the messages.
#[derive(Debug)]
pub(super) struct Signalled {
    /// Itself and the unsignalled ones before it.
    pub requests: u8,
    /// How many of those are frames rather than a probe.
    frames: u8,
    pub has_buffer: bool,
}

#[derive(Debug)]
pub(super) struct Connection<Q: Queues> {
    pub messages: Pair<Q, Signalled>,
    /// The immediate for frames to the peer, without a kind.
    pub label: Immediate,
    /// The number of the queue pair for messages while the connection is open.
    pub open_pair: u32,
    /// The frames read from the peer, and those sent to it up to the last signalled request.
    pub received: u32,
    sent: u32,
    /// The peer's `received`, from its `Close`.
    pub acknowledged: Option<u32>,
    pub is_unrung: bool,
    pub is_pending: bool,
    /// Whether frames from the peer are dropped, because it has broken the protocol.
    pub is_ignored: bool,
    pub state: StateMachine,
    pub rma_qp: RmaQp<Q>,
    /// Where the peer's RMA queue pair ends.
    pub target: Option<QueuePair>,
    pub is_invited: bool,
    /// By `Control`, the latest frame of that kind that found no room.
    pub owed: [Option<End>; 3],
    pub way: PathInfo,
    pub address: Address,
}

impl<Q: Queues> Connection<Q> {
    pub fn new(
        messages: Pair<Q, Signalled>,
        way: PathInfo,
        state: StateMachine,
        address: Address,
    ) -> Self {
        Self {
            messages,
            label: Immediate::new(),
            open_pair: NO_PAIR,
            received: 0,
            sent: 0,
            acknowledged: None,
            is_unrung: false,
            is_pending: false,
            is_ignored: false,
            state,
            rma_qp: RmaQp::Absent,
            target: None,
            is_invited: false,
            owed: [None; _],
            way,
            address,
        }
    }

    /// Lets frames flow while the connection is open, and stops them once it has failed.
    pub fn follow_state(&mut self) {
        if self.state.is_over() {
            self.open_pair = NO_PAIR;
            self.messages.granted -= std::mem::take(&mut self.messages.unsignalled);
        } else if self.state.is_open() {
            self.open_pair = self.messages.end.queue_pair();
        }
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.open_pair != NO_PAIR
    }

    /// Whether the peer's NIC, or the peer as it left, has acknowledged every frame.
    pub fn is_flushed(&self) -> bool {
        let Pair {
            signalled,
            granted,
            unsignalled,
            ..
        } = &self.messages;
        let since = (granted - unsignalled) as u32;
        since == 0 && signalled.iter().all(|request| request.frames == 0)
            || self.acknowledged == Some(self.sent.wrapping_add(since))
    }

    pub fn owes_control(&self) -> bool {
        self.owed.iter().any(Option::is_some)
    }

    /// Sends a frame as a signalled request. The inner error means that the device has failed.
    #[inline(always)]
    pub fn send(
        &mut self,
        pairs: &mut Pairs<Q>,
        immediate: Immediate,
        frame: Frame<'_>,
        more: bool,
    ) -> Result<Result<(), Loss>, Busy> {
        let is_open = self.is_open();
        let messages = &mut self.messages;
        // Waiting until a whole run of unsignalled requests fits keeps completions rare under load.
        let run = limits::UNSIGNALLED - messages.unsignalled;
        if !is_open || messages.reserved + 1 + run > limits::SEND_DEPTH || !pairs.has_room() {
            return Err(Busy);
        }
        let (immediate, len) = (zerocopy::transmute!(immediate), frame.payload_len());
        let is_inline = messages.can_inline && len <= messages.max_inline_payload;
        let posted = if is_inline {
            // SAFETY: it fits inline, and `reserved` is below the depth.
            unsafe {
                pairs
                    .queues
                    .send_inline(&mut messages.sender, immediate, frame, true, more)
            }
        } else {
            let index = pairs.take_buffer(messages).ok_or(Busy)?;
            let buffer = pairs.outgoing.get(index);
            buffer.copy_from(frame.word.to_le_bytes()[..].into());
            frame.copy_to(buffer.skip(WORD));
            let piece = pairs.outgoing.piece(index, WORD + len);
            // SAFETY: the buffer is the pair's until the request completes.
            unsafe {
                pairs.queues.post(
                    &mut messages.sender,
                    Request::Send { immediate },
                    piece,
                    more,
                )
            }
        };
        // Idle peers keep their grants, so those stop while half of the room is still free.
        let is_roomy = pairs.room > pairs.queues.shared().capacity / 2;
        let grant = if is_inline && is_roomy { run } else { 0 };
        self.count_signalled(pairs, true, !is_inline, grant);
        Ok(posted.map_err(refused_post))
    }

    /// Posts an empty write, which the peer's NIC acknowledges by itself, unless a completion is
    /// due anyway.
    pub fn probe(&mut self, pairs: &mut Pairs<Q>) -> Result<(), Loss> {
        if !self.is_open() || !self.messages.signalled.is_empty() || pairs.room == 0 {
            return Ok(());
        }
        let nothing = Request::Write { address: 0, key: 0 };
        // SAFETY: it names no memory, and one run of unsignalled requests is less than the depth.
        let posted = unsafe {
            pairs
                .queues
                .post(&mut self.messages.sender, nothing, Sge::default(), false)
        };
        self.count_signalled(pairs, false, false, 0);
        posted.map_err(refused_post)
    }

    #[inline(always)]
    fn count_signalled(
        &mut self,
        pairs: &mut Pairs<Q>,
        is_frame: bool,
        has_buffer: bool,
        grant: usize,
    ) {
        let messages = &mut self.messages;
        let before = (messages.granted - messages.unsignalled) as u8;
        let frames = before + u8::from(is_frame);
        self.sent = self.sent.wrapping_add(frames.into());
        messages.signalled.push_back(Signalled {
            requests: before + 1,
            frames,
            has_buffer,
        });
        pairs.reserve(messages, 1 + grant);
        messages.unsignalled += grant;
        messages.granted = messages.unsignalled;
    }
}

const _: () =
    assert!(limits::UNSIGNALLED < limits::SEND_DEPTH && limits::UNSIGNALLED < u8::MAX as usize);

/// The way for this endpoint's operations on one peer. It is made when the peer first registers
/// memory, and again after a refusal has broken it.
#[derive(Debug)]
pub(super) enum RmaQp<Q: Queues> {
    Absent,
    /// The peer has been asked for the other end.
    Asked(Pair<Q, Operation>),
    Open(Pair<Q, Operation>),
    /// One side could not make its end.
    Impossible,
}

impl<Q: Queues> RmaQp<Q> {
    pub fn into_pair(self) -> Option<Pair<Q, Operation>> {
        match self {
            Self::Asked(pair) | Self::Open(pair) => Some(pair),
            Self::Absent | Self::Impossible => None,
        }
    }
}
