//! A topic's name and settings.

#![forbid(unsafe_code)]

use super::terms::{Shape, Slow};
use crate::{Config, Error, Result};

pub(super) const MAX_NAME: usize = 80;

/// Describes a topic. It has one publisher, whose settings for the queue are the ones that count.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Topic {
    name: String,
    pub(super) shape: Shape,
    pub(super) config: Config,
}

impl Topic {
    /// A name has 1 to 80 bytes, and belongs to one user in one network namespace.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.trim().into(),
            shape: Shape::default(),
            config: Config::new(),
        }
    }

    /// How many messages a subscriber may fall behind. The default is 1,024.
    pub fn depth(mut self, messages: usize) -> Self {
        self.shape.depth = messages;
        self
    }

    /// How many earlier messages a new subscriber gets, up to the depth. The default is none.
    pub fn history(mut self, messages: usize) -> Self {
        self.shape.history = messages;
        self
    }

    /// The longest message. The default is 4 KiB. Only the pages that are written take memory.
    pub fn max_len(mut self, bytes: usize) -> Self {
        self.shape.max_len = bytes;
        self
    }

    /// How many subscribers there may be at once. The default is 256.
    pub fn max_subscribers(mut self, subscribers: usize) -> Self {
        self.shape.max_subscribers = subscribers;
        self
    }

    /// What happens when a subscriber is the whole depth behind.
    pub fn slow(mut self, policy: Slow) -> Self {
        self.shape.slow = policy;
        self
    }

    /// How this side waits, for how long, and which providers it listens or dials with.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    pub(super) fn name(&self) -> Result<&str> {
        match self.name.len() {
            1..=MAX_NAME => Ok(&self.name),
            _ => Err(Error::Invalid("a topic's name must have 1 to 80 bytes")),
        }
    }
}
