//! Pairing messages with receives, oldest first.
//!
//! Both queues try their oldest entry first, which is all that traffic in order ever needs. Only
//! when a longer queue misses is it hashed, by the part of the envelope that the receive looks at,
//! so the cost stays flat for masked and wildcard receives as well as exact ones.

#![forbid(unsafe_code)]

mod hashed;
mod list;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;
mod waiting;

pub(crate) use list::{Ends, Links};
pub(crate) use posted::Posted;
pub(crate) use unexpected::UnexpectedQueue;
pub(crate) use waiting::Waiting;

use crate::message::{Class, Filter, Label, Peer};

/// Up to this many entries are quicker to walk than to hash.
const SHORT: usize = 8;
const ANY_SOURCE: u32 = Peer::ANY.number;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    tag: u64,
    pub source: u32,
    class: Class,
}

impl Envelope {
    #[inline(always)]
    pub fn new(source: u32, label: Label) -> Self {
        Self {
            tag: label.tag,
            source,
            class: label.class(),
        }
    }

    /// The pattern that matches nothing else.
    #[cfg(feature = "tokio")]
    pub fn exactly(self) -> Pattern {
        self.seen_as(Shape {
            compared: u64::MAX,
            directed: true,
        })
    }

    /// The one pattern of this shape that matches.
    fn seen_as(self, shape: Shape) -> Pattern {
        Pattern {
            tag: self.tag & shape.compared,
            compared: shape.compared,
            source: if shape.directed {
                self.source
            } else {
                ANY_SOURCE
            },
            class: self.class,
        }
    }
}

/// What a receive asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pattern {
    tag: u64,
    compared: u64,
    source: u32,
    class: Class,
}

impl From<Filter> for Pattern {
    #[inline(always)]
    fn from(filter: Filter) -> Self {
        Self {
            tag: filter.tag & !filter.ignore,
            compared: !filter.ignore,
            source: filter.source.number,
            class: filter.class,
        }
    }
}

impl Pattern {
    #[inline(always)]
    pub fn matches(&self, envelope: Envelope) -> bool {
        envelope.tag & self.compared == self.tag
            && envelope.class == self.class
            && (self.source == ANY_SOURCE || self.source == envelope.source)
    }

    pub fn is_for_anyone(&self) -> bool {
        self.source == ANY_SOURCE
    }

    /// The same, for one sender's messages alone.
    pub fn only_from(self, source: u32) -> Self {
        Self { source, ..self }
    }

    fn shape(&self) -> Shape {
        Shape {
            compared: self.compared,
            directed: self.source != ANY_SOURCE,
        }
    }
}

/// Which parts of an envelope a pattern looks at. A program uses few shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Shape {
    compared: u64,
    directed: bool,
}
