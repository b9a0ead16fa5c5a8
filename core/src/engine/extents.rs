//! The places in a window that a put or a get of many pieces covers.

#![forbid(unsafe_code)]

use std::cell::Cell;

use tautline_hw::shared::{DestBuf, SourceBuf};
use zerocopy::{FromZeros, IntoBytes};

use super::wire::{Extent, LONG};

/// Runs of a window, taken as one run of bytes. A position counts through all of them.
#[derive(Debug, Default)]
pub(super) struct Extents {
    /// The position of the first one's first byte.
    start: usize,
    list: Vec<Extent>,
    /// The one that was asked for last.
    recent: Cell<usize>,
}

impl Extents {
    /// Adds `len` bytes at `offset` in the window. There must be at least one.
    pub fn push(&mut self, offset: u64, len: usize) {
        for start in (0..len).step_by(LONG) {
            let end = ((self.end() + LONG.min(len - start)) as u64).into();
            self.list.push(Extent {
                offset: offset.saturating_add(start as u64).into(),
                end,
            });
        }
    }

    /// A peer's extents, unless they are malformed.
    pub fn read(start: u64, from: SourceBuf<'_>) -> Option<Self> {
        let mut list = vec![Extent::new_zeroed(); from.len() / size_of::<Extent>()];
        DestBuf::from(list.as_mut_bytes()).copy_from(from);
        let ends = std::iter::once(start).chain(list.iter().map(|extent| extent.end.get()));
        let is_sound = !list.is_empty() && ends.is_sorted_by(|a, b| a < b);
        is_sound.then(|| Self {
            start: start as usize,
            list,
            recent: Cell::new(0),
        })
    }

    /// The position after the last byte.
    pub fn end(&self) -> usize {
        self.start_of(self.list.len())
    }

    fn start_of(&self, index: usize) -> usize {
        index
            .checked_sub(1)
            .map_or(self.start, |before| self.list[before].end.get() as usize)
    }

    fn index_of(&self, position: usize) -> usize {
        let holds = |&index: &usize| {
            index < self.list.len()
                && (self.start_of(index)..self.start_of(index + 1)).contains(&position)
        };
        let near = [self.recent.get(), self.recent.get() + 1]
            .into_iter()
            .find(holds);
        let index = near.unwrap_or_else(|| {
            self.list
                .partition_point(|extent| extent.end.get() <= position as u64)
        });
        self.recent.set(index);
        index
    }

    /// Where in the window a position lies, and how many bytes follow it there.
    pub fn locate(&self, position: usize) -> (u64, usize) {
        let index = self.index_of(position);
        self.list.get(index).map_or((0, 0), |extent| {
            let into = position.saturating_sub(self.start_of(index)) as u64;
            (
                extent.offset.get().saturating_add(into),
                extent.end.get() as usize - position,
            )
        })
    }

    /// Up to `most` of them as they go on the wire, from the one that starts at `position`, and the
    /// position after those.
    pub fn batch(&self, position: usize, most: usize) -> (&[u8], usize) {
        let first = self.index_of(position);
        let fit = |extent: &Extent| extent.end.get() as usize - position <= LONG;
        let last = first + self.list[first..].partition_point(fit).min(most);
        (self.list[first..last].as_bytes(), self.start_of(last))
    }
}
