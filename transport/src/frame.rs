//! The unit in which the engine and a provider exchange bytes.

use tautline_hw::shared::{DestBuf, SourceBuf};

/// One unit of transfer. The receiver sees `head` and `body` joined as one payload.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// The engine's meaning for the frame. Only [`Frame::STREAM`] concerns a provider.
    pub kind: u8,
    /// A message's tag, or an operation's number.
    pub word: u64,
    /// The first part of the payload.
    pub head: &'a [u8],
    /// The rest of the payload.
    pub body: SourceBuf<'a>,
}

impl Frame<'_> {
    /// The kind of the frames that carry the bulk of a long message. A provider may deliver one in
    /// several pieces, or through [`Sink::dest_buf`](crate::Sink::dest_buf), and may change its word.
    pub const STREAM: u8 = 0;

    /// The least that [`Route::max_frame`](crate::Route::max_frame) may be, since the engine's own
    /// frames must fit.
    pub const MIN_CAPACITY: usize = 128;

    /// The length of the payload.
    #[inline(always)]
    pub fn payload_len(&self) -> usize {
        self.head.len() + self.body.len()
    }

    /// A copy for a call out of line. Passing the original would make the fast path store it too.
    #[inline(always)]
    #[must_use]
    pub fn behind_barrier(self) -> Self {
        Self {
            word: std::hint::black_box(self.word),
            ..self
        }
    }

    /// The word of a stream frame that has `left` bytes of its stream to go, its own included.
    pub fn stream_word(hint: u8, left: usize) -> u64 {
        (left as u64) << u8::BITS | u64::from(hint)
    }

    /// The receiver's [`Plan::hint`](crate::Plan::hint) and the bytes left, from a stream frame's
    /// word.
    #[inline(always)]
    pub fn hint(word: u64) -> (u8, usize) {
        (word as u8, (word >> u8::BITS) as usize)
    }

    /// Copies the payload to the start of `to`, or as much of it as fits.
    #[inline(always)]
    pub fn copy_to(&self, to: DestBuf<'_>) {
        if !self.head.is_empty() {
            to.copy_from(self.head.into());
        }
        to.skip(self.head.len()).copy_from(self.body);
    }
}

/// A frame that has arrived, and is still in the link's memory.
#[derive(Clone, Copy, Debug)]
pub struct Received<'a> {
    /// As [`Frame::kind`].
    pub kind: u8,
    /// As [`Frame::word`].
    pub word: u64,
    /// The head and the body, joined.
    pub payload: SourceBuf<'a>,
}

/// The link has no room now. It took nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Busy;
