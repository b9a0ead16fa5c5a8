//! Reading one peer's frames out of its segment.

use std::sync::atomic::AtomicU64;

use tautline_hw::shared::Landing;
use tautline_hw::{PeerId, Sink, lane};

use super::segment::{HEAD_WORDS, Segment, Span};
use super::spec::{Lane, Marker, Slot};

/// Slots read from one peer before the others get their turn.
const BUDGET: usize = 64;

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
        let head = &theirs.slot(self.span, self.index)[..HEAD_WORDS];
        lane::peek::<Lane, _>(head, self.index, self.span.slots)
    }

    /// Delivers `entry`, which came from `peek`, and what follows it.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        mut entry: Slot,
        from: PeerId,
        theirs: &Segment,
        progress: &AtomicU64,
        sink: &mut impl Sink,
    ) -> Result<(), Interruption> {
        for _ in 0..BUDGET {
            if entry.marker() != Marker::FRAME {
                return self.follow(entry.marker(), entry.word(), progress);
            }
            let len = usize::from(entry.length());
            let payload = if len <= Slot::PAYLOAD.size {
                Landing::of(theirs.slot(self.span, self.index)).range(Slot::PAYLOAD.offset, len)
            } else {
                Landing::of(&theirs.pool).range(entry.place() as usize, len)
            };
            let payload = payload.ok_or(Interruption::Garbage)?.payload();
            sink.frame(from, entry.kind(), entry.word(), payload);
            self.index += 1;
            lane::report_consumed(progress, self.consumed());
            match self.peek(theirs) {
                Some(next) => entry = next,
                None => break,
            }
        }
        Ok(())
    }

    #[cold]
    fn follow(
        &mut self,
        marker: Marker,
        word: u64,
        progress: &AtomicU64,
    ) -> Result<(), Interruption> {
        self.index += 1;
        lane::report_consumed(progress, self.consumed());
        match marker {
            Marker::WAKE_ME => Err(Interruption::WakeAsked),
            Marker::MOVE_ON => {
                // A writer alternates between widths, which also rules out a lane naming itself.
                let next = Span::of_lane(word as usize).filter(|to| to.slots != self.span.slots);
                self.span = next.ok_or(Interruption::Garbage)?;
                (self.base, self.index) = (self.consumed(), 0);
                Ok(())
            }
            _ => Err(Interruption::Garbage),
        }
    }
}
