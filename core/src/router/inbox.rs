//! Putting the frames of several lanes back in order, each once.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use tautline_transport::{Frame, Received, SourceBuf};

use super::wire::{Record, WINDOW, span};

/// A correct sender stays within the window, and repeats some of it after a failure.
const MAX_HELD: usize = 4 * WINDOW as usize;

#[derive(Debug)]
struct Early {
    kind: u8,
    word: u64,
    payload: Vec<u8>,
}

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// The position of the next frame to deliver.
    pub received: u64,
    early: BTreeMap<u64, Early>,
    held: usize,
}

impl Inbox {
    #[inline(always)]
    pub fn has_early(&self) -> bool {
        self.held > 0
    }

    /// Keeps a frame that cannot be delivered yet. False if the sender has overrun its window.
    pub fn hold(&mut self, at: u64, frame: Received<'_>) -> bool {
        let len = frame.payload.len();
        let is_news = at.saturating_add(span(frame.kind, len)) > self.received
            && self
                .early
                .get(&at)
                .is_none_or(|known| known.payload.len() < len);
        if is_news && self.held < MAX_HELD {
            let mut payload = Vec::with_capacity(len);
            frame.payload.append_to(&mut payload);
            self.held += Record::SIZE + len;
            let shorter = self.early.insert(
                at,
                Early {
                    kind: frame.kind,
                    word: frame.word,
                    payload,
                },
            );
            self.held -= shorter.map_or(0, |it| Record::SIZE + it.payload.len());
        }
        self.held < MAX_HELD
    }

    /// Delivers the frames whose turn has come, without the part of each that has been delivered.
    pub fn release(&mut self, mut deliver: impl FnMut(Received<'_>)) {
        while let Some(first) = self
            .early
            .first_entry()
            .filter(|first| *first.key() <= self.received)
        {
            let (
                at,
                Early {
                    kind,
                    word,
                    payload,
                },
            ) = first.remove_entry();
            self.held -= Record::SIZE + payload.len();
            let (end, seen) = (
                at + span(kind, payload.len()),
                (self.received - at) as usize,
            );
            if end > self.received && (seen == 0 || kind == Frame::STREAM) {
                self.received = end;
                deliver(Received {
                    kind,
                    word,
                    payload: SourceBuf::from(&payload[seen..]),
                });
            }
        }
    }
}
