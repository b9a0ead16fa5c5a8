//! The fast paths of receiving: whole messages for the receives that are next in line.
//!
//! They look up once whatever does not depend on a message, and call nothing, so that it stays in
//! registers. A frame that they do not take is left as it was.

#![forbid(unsafe_code)]

use tautline_hw::shared::Payload;
use tautline_transport::{PeerId, Received, Transport};

use super::ops::{Op, OpId, Report, Stage};
use super::wire::{self, MESSAGE_COST};
use super::{Engine, State};
use crate::matching::Waiting;
use crate::message::Class;
use crate::{Label, Peer};

/// A message that is in its receive's memory, whose operation has yet to be ended.
#[derive(Clone, Copy)]
pub(crate) struct Caught {
    pub peer: Peer,
    pub label: Label,
    pub len: usize,
}

/// The label and bytes of a frame that is a whole message with the marks of `like`.
#[inline(always)]
fn open(frame: Received<'_>, like: Label) -> Option<(Label, Payload<'_>)> {
    let mut label = Label {
        tag: frame.word,
        ..like
    };
    if frame.kind != wire::kind(wire::WHOLE, like) {
        return None;
    } else if !like.has_data() {
        return Some((label, frame.payload));
    }
    let (data, bytes) = frame.payload.read()?;
    label.data = u64::from_le_bytes(data);
    Some((label, bytes))
}

/// What a run of messages has in common, and what it may cost.
struct Run {
    peer: Peer,
    class: Class,
    allowance: usize,
    /// The ways of reporting that its receives ask for, joined.
    reports: u8,
}

impl Run {
    /// Ends receives with frames for as long as they match and fit, and says how many.
    #[inline(always)]
    fn fill<'a, const HAS_DATA: bool>(
        &mut self,
        line: &[Waiting],
        ops: &mut [Op],
        mut frames: impl Iterator<Item = Received<'a>>,
    ) -> usize {
        let plain = Label::new(self.class, 0);
        let like = if HAS_DATA { plain.with_data(0) } else { plain };
        let mut rest = line;
        while let [waiting, later @ ..] = rest
            && let Some(frame) = frames.next()
            && self.fill_one(waiting, ops, frame, like).is_some()
        {
            rest = later;
        }
        line.len() - rest.len()
    }

    #[inline(always)]
    fn fill_one(
        &mut self,
        waiting: &Waiting,
        ops: &mut [Op],
        frame: Received<'_>,
        like: Label,
    ) -> Option<()> {
        let (label, bytes) = open(frame, like)?;
        let (len, op) = (bytes.len(), ops.get_mut(waiting.id as usize)?);
        if !waiting.has_tag(label.tag) || !waiting.admits(self.peer.number) {
            return None;
        }
        let into = op.memory.unbroken().range(0, len)?;
        self.allowance = self.allowance.checked_sub(len + MESSAGE_COST)?;
        (op.peer, op.len, op.stage) = (self.peer, len, Stage::Done);
        (op.label.tag, op.label.marks) = (label.tag, label.marks);
        if label.has_data() {
            op.label.data = label.data;
        }
        self.reports |= op.report as u8;
        into.copy_from(bytes);
        Some(())
    }
}

impl State {
    /// Gives frames like the first to the oldest receives of its class, for as long as they match,
    /// fit and make no credit due. Returns how many.
    #[inline(always)]
    pub(super) fn catch_run<'a>(
        &mut self,
        from: PeerId,
        frames: impl Iterator<Item = Received<'a>> + Clone,
    ) -> usize {
        let (Some(first), Some((peer, conversation))) =
            (frames.clone().next(), self.peers.current(from))
        else {
            return 0;
        };
        let (like, allowance) = (wire::label(first.kind, 0), conversation.allowance());
        let (line, ops) = (
            self.posted.of(like.class()).in_line(),
            self.ops.as_mut_slice(),
        );
        let mut run = Run {
            peer,
            class: like.class(),
            allowance,
            reports: Report::Ticket as u8,
        };
        let count = if like.has_data() {
            run.fill::<true>(line, ops, frames)
        } else {
            run.fill::<false>(line, ops, frames)
        };
        if count == 0 {
            return 0;
        }
        let cost = allowance - run.allowance;
        conversation.took(cost);
        self.counters
            .count_received(count, cost - count * MESSAGE_COST);
        if run.reports != Report::Ticket as u8 {
            self.report_run(like.class(), count);
        }
        let queue = self.posted.of(like.class());
        queue.advance(count);
        self.sated = queue.is_empty();
        count
    }

    #[inline(never)]
    fn report_run(&mut self, class: Class, count: usize) {
        for waiting in &self.posted.of(class).in_line()[..count] {
            let id = self.ops.id(waiting.id);
            match self.ops[id.index].report {
                Report::Ticket => {}
                Report::Event => self.finished.push(id),
                Report::Nobody => drop(self.ops.collect(id)),
            }
        }
    }

    /// The receive that is alone among those for tagged messages, or else for untagged ones.
    #[inline(always)]
    pub fn lone_receive(&mut self) -> Option<OpId> {
        let is_untagged = self.posted.of(Class::TAGGED).is_empty();
        let class = if is_untagged {
            Class::UNTAGGED
        } else {
            Class::TAGGED
        };
        match self.posted.of(class).in_line() {
            [waiting] => Some(self.ops.id(waiting.id)),
            _ => None,
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Takes the message of a receive that is alone in its class, looking `patience` more times if
    /// nothing has come. `None` leaves everything to a full turn.
    #[inline(always)]
    pub fn catch(&mut self, id: OpId, report: Report, patience: u32) -> Option<Caught> {
        let state = &mut self.state;
        if self.batching || !state.attention.is_empty() {
            return None;
        }
        let from = self.link.favourite()?;
        let op = state.ops.posted(id, report)?;
        let like = Label::new(op.class, 0);
        let queue = state.posted.of(op.class);
        let &[waiting] = queue.in_line() else {
            return None;
        };
        let (peer, conversation) = state.peers.current(from)?;
        let room = conversation.allowance().checked_sub(MESSAGE_COST)?;
        let into = op.memory.unbroken().take(room);
        if !waiting.admits(from.0) {
            return None;
        }
        let (label, len) = self.link.offer(
            from,
            patience,
            #[inline(always)]
            move |frame| {
                let (label, bytes) = open(frame, like).or_else(|| {
                    std::hint::cold_path();
                    open(frame, like.with_data(0))
                })?;
                let into = into.range(0, bytes.len());
                let into = into.filter(|_| waiting.has_tag(label.tag))?;
                Some((label, into.copy_from(bytes)))
            },
        )?;
        queue.clear();
        conversation.took(len + MESSAGE_COST);
        state.counters.count_received(1, len);
        Some(Caught { peer, label, len })
    }
}
