//! Frames from an endpoint to itself. They take the same path through the engine as any others.

#![forbid(unsafe_code)]

use tautline_transport::{Frame, Sink};

use super::OWN;
use super::connection::Sizes;
use super::wire::MAX_WHOLE;

const FRAME: usize = 32 << 10;
const MAX_BYTES: usize = 4 * FRAME;
const MAX_FRAMES: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Loopback {
    /// The kind, word and payload length of each.
    frames: Vec<(u8, u64, usize)>,
    payloads: Vec<u8>,
}

impl Loopback {
    pub fn sizes() -> Sizes {
        Sizes::new(FRAME, FRAME, MAX_WHOLE, 0)
    }

    pub fn push(&mut self, frame: Frame<'_>) -> bool {
        let fits = self.payloads.len() < MAX_BYTES && self.frames.len() < MAX_FRAMES;
        if fits {
            self.frames
                .push((frame.kind, frame.word, frame.payload_len()));
            self.payloads.extend_from_slice(frame.head);
            frame.body.append_to(&mut self.payloads);
        }
        fits
    }

    pub fn deliver(&mut self, sink: &mut impl Sink) -> bool {
        let any = !self.frames.is_empty();
        let mut rest = &self.payloads[..];
        for (kind, word, len) in self.frames.drain(..) {
            let (payload, after) = rest.split_at(len);
            sink.frame(OWN, kind, word, payload.into());
            rest = after;
        }
        self.payloads.clear();
        any
    }
}
