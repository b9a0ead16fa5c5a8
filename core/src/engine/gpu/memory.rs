//! What an operation or a window keeps about its GPU memory.

#![forbid(unsafe_code)]

use tautline_cuda::ipc::{Grant, Reach};
use tautline_cuda::{DeviceBuffer, Mark};

use crate::engine::extents::Extents;

/// An operation's bytes on a GPU.
#[derive(Debug)]
pub struct OnDevice {
    pub buffer: DeviceBuffer,
    /// The runs of the buffer that it moves, if not all of it.
    pub pieces: Option<Extents>,
    /// A host copy of a message that travels unasked, or of a short get.
    pub landing: Vec<u8>,
    /// Whether a send or a request has waited for its stream, and chosen its way.
    pub is_prepared: bool,
    /// Whether a request has asked how its window can be reached.
    pub has_asked: bool,
    /// Whether the list of those that wait has it.
    pub is_parked: bool,
    pub grant: Option<Grant>,
    /// The queue and the place in it of its copy, and the peer's memory that this uses.
    pub copying: Option<(usize, Mark)>,
    pub reach: Option<Reach>,
}

impl OnDevice {
    pub fn new(buffer: &DeviceBuffer) -> Box<Self> {
        Box::new(Self {
            buffer: buffer.clone(),
            pieces: None,
            landing: Vec::new(),
            is_prepared: false,
            has_asked: false,
            is_parked: false,
            grant: None,
            copying: None,
            reach: None,
        })
    }

    /// Narrows it to these runs, and gives their length in all. `None` if one lies outside it.
    pub fn select(&mut self, runs: impl Iterator<Item = (usize, usize)>) -> Option<usize> {
        let pieces = self.pieces.insert(Extents::default());
        for (start, len) in runs {
            self.buffer.address_of(start as u64, len)?;
            pieces.push(start as u64, len);
        }
        Some(pieces.end())
    }

    /// Where in the buffer a position lies, and how many bytes follow it there.
    pub fn locate(&self, position: usize) -> (u64, usize) {
        match &self.pieces {
            Some(pieces) => pieces.locate(position),
            None => (position as u64, self.buffer.len().saturating_sub(position)),
        }
    }
}

/// A window's bytes on a GPU.
#[derive(Debug)]
pub struct DeviceWindow {
    pub buffer: DeviceBuffer,
    /// It is made for the first peer on this host, and serves them all.
    pub grant: Option<Grant>,
}
