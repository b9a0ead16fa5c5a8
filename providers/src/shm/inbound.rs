//! Reading one peer's frames out of its segment.

use std::sync::atomic::AtomicU64;

use tautline_hw::shared::Landing;
use tautline_hw::{PeerId, Sink, lane};

use super::segment::{Segment, Span};
use super::spec::{Lane, Marker, Slot};

/// Slots read from one peer before the others get their turn.
const BUDGET: u64 = 64;

/// Why reading stopped, where the link has to act.
pub(super) enum Interruption {
    WakeAsked,
    Garbage,
}

#[derive(Debug)]
pub(super) struct Inbound {
    span: Span,
    index: u64,
    /// Slots read in earlier lanes.
    base: u64,
}

impl Inbound {
    pub fn new(span: Span) -> Self {
        Self {
            span,
            index: 0,
            base: 0,
        }
    }

    #[inline(always)]
    pub fn consumed(&self) -> u64 {
        self.base + self.index
    }

    #[inline(always)]
    pub fn peek(&self, theirs: &Segment) -> Option<Slot> {
        let head = &theirs.slot(self.span, self.index).head;
        lane::peek::<Lane, _, _>(head, self.index, self.span.slots())
    }

    /// Delivers what has been published, starting with a slot that `peek` has seen.
    #[inline(never)]
    pub fn deliver(
        &mut self,
        from: PeerId,
        theirs: &Segment,
        progress: &AtomicU64,
        sink: &mut impl Sink,
    ) -> Result<(), Interruption> {
        let (span, mut index) = (self.span, self.index);
        let end = index + BUDGET;
        while index != end {
            let slot = theirs.slot(span, index);
            let Some(entry) = lane::peek::<Lane, _, _>(&slot.head, index, span.slots()) else {
                break;
            };
            let len = usize::from(entry.length());
            index += 1;
            if entry.marker() != Marker::FRAME {
                self.index = index;
                return self.follow(entry.marker(), entry.word(), progress);
            } else if let Some(inline) = Landing::of(&slot.payload).range(0, len) {
                sink.frame(from, entry.kind(), entry.word(), inline.payload());
            } else {
                let pooled = Landing::of(&theirs.pool).range(entry.place() as usize, len);
                let pooled = pooled.ok_or(Interruption::Garbage)?;
                sink.frame(from, entry.kind(), entry.word(), pooled.payload());
                // The writer may be waiting for the block.
                lane::report_consumed(progress, self.base + index);
            }
            if sink.is_sated() {
                break;
            }
        }
        self.index = index;
        lane::report_consumed(progress, self.consumed());
        Ok(())
    }

    #[cold]
    fn follow(
        &mut self,
        marker: Marker,
        word: u64,
        progress: &AtomicU64,
    ) -> Result<(), Interruption> {
        lane::report_consumed(progress, self.consumed());
        match marker {
            Marker::WAKE_ME => Err(Interruption::WakeAsked),
            Marker::MOVE_ON => {
                // A writer alternates between widths, which also rules out a lane naming itself.
                let next =
                    Span::of_lane(word as usize).filter(|to| to.slots() != self.span.slots());
                self.span = next.ok_or(Interruption::Garbage)?;
                (self.base, self.index) = (self.consumed(), 0);
                Ok(())
            }
            _ => Err(Interruption::Garbage),
        }
    }
}
