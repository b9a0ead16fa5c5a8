//! What an endpoint and each of its connections keep for GPU memory.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tautline_cuda::{Context, Lanes, Mark, Queue, Reader, Result, Writer};

use crate::engine::ops::OpId;

/// A GPU wakes nobody, so an endpoint that waits for one sleeps no longer than this.
const NAP: Duration = Duration::from_micros(50);
/// Reasons for staging that are remembered, so that each is logged once.
const MAX_WARNINGS: usize = 16;

/// The copies in one context, and whose they are.
#[derive(Debug)]
pub struct Copier {
    pub queue: Queue,
    pub running: VecDeque<(Mark, OpId)>,
}

#[derive(Debug, Default)]
pub struct Gpus {
    pub copiers: Vec<Copier>,
    /// Operations that wait for the program's streams, or for the answer to a question about a window.
    pub parked: VecDeque<(OpId, Option<OpId>)>,
    pub lanes: Lanes,
    warned: Vec<Arc<str>>,
}

impl Gpus {
    /// The number of a context's copier.
    pub fn copier(&mut self, context: Context) -> Result<usize> {
        let found = self
            .copiers
            .iter()
            .position(|it| it.queue.context() == context);
        found.map_or_else(
            || {
                let (queue, running) = (Queue::new(context)?, VecDeque::new());
                self.copiers.push(Copier { queue, running });
                Ok(self.copiers.len() - 1)
            },
            Ok,
        )
    }

    pub fn is_busy(&self) -> bool {
        !self.parked.is_empty() || self.copiers.iter().any(|it| !it.running.is_empty())
    }

    /// How soon to look again.
    pub fn next_look(&self) -> Option<Duration> {
        self.is_busy().then_some(NAP)
    }

    pub fn warn_of_staging(&mut self, why: &str) {
        if self.warned.len() < MAX_WARNINGS && self.warned.iter().all(|seen| **seen != *why) {
            self.warned.push(why.into());
            tracing::warn!("GPU memory goes through host memory, which is slower: {why}");
        }
    }
}

/// Tells a stream from the others on its connection: an operation, or a window and a peer's request.
pub type StreamName = (u64, u64);

#[derive(Debug, Default)]
pub struct WithPeer {
    /// The lanes of the two streams, while those have GPU memory at this end.
    pub reader: Option<Box<(StreamName, Reader)>>,
    pub writer: Option<Box<(StreamName, Writer)>>,
    /// Whether the link takes GPU memory, once that has been asked.
    pub link_reaches: Option<bool>,
    /// Why its memory could not be mapped, if the last try failed.
    pub refusal: Option<Arc<str>>,
}
