//! The newest unexpected messages, packed end to end.
//!
//! Most are received within microseconds, and so are not worth entering in the store. They move
//! there, oldest first, before anything but a receive looks for them.
#![forbid(unsafe_code)]

use tautline_hw::shared::SourceBuf;
use tautline_transport::PeerId;

use super::wire::MESSAGE_COST;
use crate::Label;
use crate::line::Line;
use crate::matching::{Envelope, Pattern};

/// The most credit that it ties up, from all peers.
const MAX_COST: usize = 1 << 20;
/// How many messages a receive walks past. If it finds none, more than the second many move on.
const WALKED: usize = 64;
const WALKED_IN_VAIN: usize = 8;

/// It has no padding, which would be copied in pieces that stall.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Packed {
    tag: u64,
    data: u64,
    pub arrival: u64,
    marks: u32,
    from: u32,
    start: u32,
    end: u32,
}

impl Packed {
    #[inline(always)]
    pub fn from(&self) -> PeerId {
        PeerId(self.from)
    }

    #[inline(always)]
    pub fn label(&self) -> Label {
        Label {
            tag: self.tag,
            data: self.data,
            marks: self.marks as u8,
            ..Label::UNTAGGED
        }
    }
}

/// What a receive finds.
pub(super) enum Found {
    Message(Packed),
    Nothing,
    /// There are too many to walk.
    Unknown,
}

#[derive(Debug, Default)]
pub(super) struct Overflow {
    messages: Line<Packed>,
    bytes: Vec<u8>,
    /// That of every message since it was last empty.
    cost: usize,
}

impl Overflow {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// False if that would take more than a part of the sender's `allowance`, since only the store
    /// widens one.
    #[inline(always)]
    pub fn push(
        &mut self,
        (from, label, arrival): (PeerId, Label, u64),
        bytes: SourceBuf<'_>,
        allowance: usize,
    ) -> bool {
        if self.is_empty() {
            self.bytes.clear();
            self.cost = 0;
        }
        let cost = self.cost + bytes.len() + MESSAGE_COST;
        if cost > MAX_COST.min(allowance / 4) {
            return false;
        }
        self.cost = cost;
        let start = self.bytes.len() as u32;
        bytes.append_to(&mut self.bytes);
        let end = self.bytes.len() as u32;
        self.messages.push(Packed {
            tag: label.tag,
            data: label.data,
            arrival,
            marks: label.marks.into(),
            from: from.0,
            start,
            end,
        });
        true
    }

    /// Takes out the oldest message that matches. Its bytes stay until the next push.
    #[inline(always)]
    pub fn take(&mut self, pattern: Pattern) -> Found {
        let matches = |it: &Packed| pattern.matches(Envelope::new(it.from, it.label()));
        match self.messages.front() {
            Some(oldest) if matches(&oldest) => {
                self.messages.advance(1);
                return Found::Message(oldest);
            }
            Some(_) => std::hint::cold_path(),
            None => return Found::Nothing,
        }
        let all = self.messages.as_slice();
        match all.iter().take(WALKED).position(matches) {
            Some(at) => Found::Message(self.messages.remove(at)),
            None if all.len() <= WALKED_IN_VAIN => Found::Nothing,
            None => Found::Unknown,
        }
    }

    pub fn pop(&mut self) -> Option<Packed> {
        self.messages.front().inspect(|_| self.messages.advance(1))
    }

    #[inline(always)]
    pub fn bytes(&self, message: &Packed) -> &[u8] {
        &self.bytes[message.start as usize..message.end as usize]
    }
}
