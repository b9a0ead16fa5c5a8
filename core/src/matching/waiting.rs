//! A receive as matching sees it.

use super::{ANY_SOURCE, Envelope, Pattern};
use crate::message::Class;

/// A receive in the line of its class.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Waiting {
    pub(super) tag: u64,
    compared: u64,
    pub(super) source: u32,
    pub id: u32,
    /// Its place in the order of posting.
    pub rank: u64,
}

impl Waiting {
    #[inline(always)]
    pub(super) fn new(
        id: u32,
        Pattern {
            tag,
            compared,
            source,
            ..
        }: Pattern,
        rank: u64,
    ) -> Self {
        Self {
            tag,
            compared,
            source,
            id,
            rank,
        }
    }

    #[inline(always)]
    pub fn is_for_anyone(&self) -> bool {
        self.source == ANY_SOURCE
    }

    #[inline(always)]
    pub fn matches(&self, envelope: Envelope) -> bool {
        self.pattern(envelope.class).matches(envelope)
    }

    #[inline(always)]
    pub fn pattern(&self, class: Class) -> Pattern {
        let Self {
            tag,
            compared,
            source,
            ..
        } = *self;
        Pattern {
            tag,
            compared,
            source,
            class,
        }
    }
}
