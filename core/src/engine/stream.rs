//! Where a stream of frames comes from or goes to, and how far it has got.

#![forbid(unsafe_code)]

use std::num::NonZero;
use std::ops::Range;

use super::ops::OpId;
use super::wire::LONG;
use crate::Denial;

const VAST: usize = 16 << 20;

/// Where a stream's bytes go. It is looked up for each piece, since it may have gone meanwhile.
#[derive(Clone, Copy, Debug)]
pub(super) enum Destination {
    /// A receive, whose whole message this is.
    Message(OpId),
    /// Part of a receive that asked for it, or all of a get.
    Part(OpId),
    Unexpected(u32),
    /// A put, with how it has gone so far. A list's offsets are positions in the connection's.
    Window {
        key: u64,
        is_list: bool,
        theirs: u64,
        denial: Option<Denial>,
    },
    Nowhere,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Inflow {
    pub destination: Destination,
    /// Where in the destination the next byte goes.
    pub offset: usize,
    /// The sender's operation, if it waits to hear that the stream has arrived.
    pub confirm: Option<NonZero<u64>>,
    pub(super) left: usize,
    pub(super) len: usize,
    /// Whether its rest follows as another stream.
    pub(super) is_paused: bool,
}

impl Inflow {
    pub fn new(destination: Destination, offset: usize, len: usize) -> Self {
        Self {
            destination,
            offset,
            confirm: None,
            left: len,
            len,
            is_paused: false,
        }
    }

    /// Whether its operation moves more than a cache would keep. A list's length is not known, but its
    /// offset says how far it has got.
    pub fn is_vast(&self) -> bool {
        let is_plain_put = matches!(self.destination, Destination::Window { is_list: false, .. });
        self.len.max(if is_plain_put { 0 } else { self.offset }) >= VAST
    }
}

/// Where a stream's bytes come from. It is looked up for each piece.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Op(OpId),
    /// A get, which starts at `base` in the window.
    Window {
        key: u64,
        base: usize,
    },
    /// The first of the connection's `get_lists`, in this window.
    List(u64),
}

#[derive(Clone, Debug)]
pub(super) struct Outflow {
    pub source: Source,
    /// What is left, as offsets into the source.
    pub range: Range<usize>,
    /// The get or the attempt that asked for it, or 0 if nothing did.
    pub theirs: u64,
    /// How much has gone since it last began.
    pub run: usize,
}

impl Outflow {
    pub fn new(source: Source, range: Range<usize>, theirs: u64) -> Self {
        Self {
            source,
            range,
            theirs,
            run: 0,
        }
    }

    pub fn is_long(&self) -> bool {
        self.range.len() > LONG && !matches!(self.source, Source::List(_))
    }
}
