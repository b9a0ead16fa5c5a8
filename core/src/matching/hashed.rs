//! Receives that are found by hashing, since too many wait to be walked.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use super::list::{self, Ends, Links};
use super::{Envelope, Pattern, Shape, Waiting};
use crate::message::Class;

const FIRST_BUCKETS: usize = 1024;

/// Each bucket is in the order of posting. The hash is seeded, so no choice of tags crowds one.
#[derive(Debug, Default)]
pub(super) struct Hashed {
    /// By their ids.
    receives: Vec<Option<Waiting>>,
    len: usize,
    /// A power of two of them, and at least twice `len`.
    buckets: Vec<Ends>,
    links: Links,
    hasher: RandomState,
    /// Each shape, and how many receives have it.
    shapes: Vec<(Shape, usize)>,
    /// The receives that name a source, by its number.
    sources: Vec<Ends>,
    source_links: Links,
}

impl Hashed {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    fn bucket(&self, Pattern { tag, source, .. }: Pattern) -> usize {
        self.hasher.hash_one((tag, source)) as usize & self.buckets.len().wrapping_sub(1)
    }

    /// Adds receives that are newer than all the others.
    pub fn extend(&mut self, receives: &[Waiting], class: Class) {
        self.reserve(receives.len(), class);
        for waiting in receives {
            let bucket = self.bucket(waiting.pattern(class));
            self.links.push(&mut self.buckets[bucket], waiting.id);
            self.note(*waiting, class);
        }
    }

    /// Adds a receive in its place among the others.
    pub fn restore(&mut self, waiting: Waiting, class: Class) {
        self.reserve(1, class);
        let bucket = self.bucket(waiting.pattern(class));
        let is_later =
            |other: u32| self.receives[other as usize].is_some_and(|it| it.rank > waiting.rank);
        (self.links).insert_in_order(&mut self.buckets[bucket], waiting.id, is_later);
        self.note(waiting, class);
    }

    /// A bucket only splits, and so its receives keep their order.
    #[inline(always)]
    fn reserve(&mut self, more: usize, class: Class) {
        let wanted = 2 * (self.len + more);
        if wanted <= self.buckets.len() {
            return;
        }
        std::hint::cold_path();
        let ids = self
            .buckets
            .iter()
            .flat_map(|ends| self.links.iter(ends.first));
        let all = Vec::from_iter(ids.filter_map(|id| self.receives[id as usize]));
        self.buckets = vec![Ends::default(); wanted.next_power_of_two().max(FIRST_BUCKETS)];
        for waiting in all {
            let bucket = self.bucket(waiting.pattern(class));
            self.links.push(&mut self.buckets[bucket], waiting.id);
        }
    }

    #[inline(always)]
    fn note(&mut self, waiting: Waiting, class: Class) {
        *list::place(&mut self.receives, waiting.id) = Some(waiting);
        self.len += 1;
        let shape = waiting.pattern(class).shape();
        match self.shapes.iter_mut().find(|(other, _)| *other == shape) {
            Some((_, count)) => *count += 1,
            None => self.shapes.push((shape, 1)),
        }
        if shape.directed {
            let ends = list::place(&mut self.sources, waiting.source);
            self.source_links.push(ends, waiting.id);
        }
    }

    /// Removes and returns the oldest receive that matches.
    #[inline(always)]
    pub fn take(&mut self, envelope: Envelope) -> Option<Waiting> {
        let mut oldest: Option<(&Waiting, usize)> = None;
        for (shape, _) in &self.shapes {
            let bucket = self.bucket(envelope.seen_as(*shape));
            let mut id = self.buckets[bucket].first;
            while let Some(Some(waiting)) = self.receives.get(id as usize) {
                if waiting.matches(envelope) {
                    if oldest.is_none_or(|(other, _)| waiting.rank < other.rank) {
                        oldest = Some((waiting, bucket));
                    }
                    break;
                }
                id = self.links.next(id);
            }
        }
        let (&waiting, bucket) = oldest?;
        self.unlink(waiting, bucket, envelope.class);
        Some(waiting)
    }

    pub fn remove(&mut self, id: u32, class: Class) {
        if let Some(&Some(waiting)) = self.receives.get(id as usize) {
            self.unlink(waiting, self.bucket(waiting.pattern(class)), class);
        }
    }

    #[inline(always)]
    fn unlink(&mut self, waiting: Waiting, bucket: usize, class: Class) {
        self.receives[waiting.id as usize] = None;
        self.len -= 1;
        self.links.remove(&mut self.buckets[bucket], waiting.id);
        let shape = waiting.pattern(class).shape();
        if let Some(at) = self.shapes.iter().position(|(other, _)| *other == shape) {
            self.shapes[at].1 -= 1;
            if self.shapes[at].1 == 0 {
                self.shapes.swap_remove(at);
            }
        }
        if shape.directed {
            let ends = &mut self.sources[waiting.source as usize];
            self.source_links.remove(ends, waiting.id);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Waiting> {
        self.receives.iter().flatten()
    }

    /// The receives that name a source.
    pub fn naming(&self, source: u32) -> impl Iterator<Item = u32> {
        let ends = self.sources.get(source as usize).copied();
        self.source_links.iter(ends.unwrap_or_default().first)
    }

    /// The sources that receives name.
    pub fn sources(&self) -> impl Iterator<Item = u32> {
        let all = (0..).zip(&self.sources);
        all.filter_map(|(source, ends)| (!ends.is_empty()).then_some(source))
    }
}
