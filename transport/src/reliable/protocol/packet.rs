//! What a sender keeps of each packet until it has been delivered.

use tautline_hw::shared::{DestBuf, SourceBuf};

use super::Nanos;
use super::pool::{Pool, weight};

/// A body up to this long needs no buffer.
const SHORT: usize = 16;

/// A frame, or a piece of one, on its way.
#[derive(Debug)]
pub struct Packet {
    pub kind: u8,
    pub word: u64,
    /// The body is in one of these two, until it cannot be needed again.
    short: [u8; SHORT],
    short_len: u8,
    pub long: Vec<u8>,
    pub sum: u32,
    pub weight: u32,
    pub fate: Fate,
    pub cause: Cause,
    pub sent_at: Nanos,
    /// Its last transmission's place among all of the sender's.
    pub stamp: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Unsent,
    InFlight,
    Lost,
    Arrived,
}

/// Why a packet was last transmitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    New,
    Overtaken,
    Timeout,
}

impl Packet {
    /// `len` is the length of the body, also if none is kept.
    #[inline(always)]
    pub fn new(kind: u8, word: u64, len: usize, sum: u32) -> Self {
        Self {
            kind,
            word,
            short: [0; SHORT],
            short_len: 0,
            long: Vec::new(),
            sum,
            weight: weight(len) as u32,
            fate: Fate::Unsent,
            cause: Cause::New,
            sent_at: 0,
            stamp: 0,
        }
    }

    /// Keeps a copy of the body.
    #[inline(always)]
    pub fn keep(&mut self, body: SourceBuf<'_>, pool: &mut Pool) {
        if body.len() <= SHORT {
            self.short_len = DestBuf::from(&mut self.short[..]).copy_from(body) as u8;
        } else {
            self.long = pool.take(body.len());
            body.append_to(&mut self.long);
        }
    }

    #[inline(always)]
    pub fn body(&self) -> &[u8] {
        if self.long.is_empty() {
            &self.short[..self.short_len.into()]
        } else {
            &self.long
        }
    }
}
