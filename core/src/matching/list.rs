//! Doubly linked lists of small numbers, which allocate only to grow.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::Pattern;

pub(super) const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub(super) struct Ends {
    pub first: u32,
    last: u32,
}

impl Default for Ends {
    fn default() -> Self {
        Self {
            first: NONE,
            last: NONE,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Node {
    previous: u32,
    next: u32,
}

/// The links of any number of lists that share no member.
#[derive(Debug, Default)]
pub(super) struct Links(Vec<Node>);

impl Links {
    #[inline(always)]
    pub fn next(&self, member: u32) -> u32 {
        self.0[member as usize].next
    }

    pub fn previous(&self, member: u32) -> Option<u32> {
        Some(self.0[member as usize].previous).filter(|number| *number != NONE)
    }

    pub fn iter(&self, first: u32) -> impl Iterator<Item = u32> {
        let member = |number| Some(number).filter(|number| *number != NONE);
        std::iter::successors(member(first), move |at| member(self.next(*at)))
    }

    /// Puts `member` ahead of `next`, or last if that is `NONE`.
    #[inline(always)]
    pub fn insert(&mut self, ends: &mut Ends, member: u32, next: u32) {
        let previous = match self.0.get_mut(next as usize) {
            Some(link) => std::mem::replace(&mut link.previous, member),
            None => std::mem::replace(&mut ends.last, member),
        };
        match self.0.get_mut(previous as usize) {
            Some(link) => link.next = member,
            None => ends.first = member,
        }
        set(&mut self.0, member, Node { previous, next });
    }

    #[inline(always)]
    pub fn remove(&mut self, ends: &mut Ends, member: u32) {
        let Node { previous, next } = self.0[member as usize];
        match self.0.get_mut(previous as usize) {
            Some(link) => link.next = next,
            None => ends.first = next,
        }
        match self.0.get_mut(next as usize) {
            Some(link) => link.previous = previous,
            None => ends.last = previous,
        }
    }
}

/// Stores a value in a table that grows to hold it.
#[inline(always)]
pub(super) fn set<T: Copy>(table: &mut Vec<T>, member: u32, value: T) {
    #[cold]
    fn grow<T: Copy>(table: &mut Vec<T>, member: u32, value: T) {
        table.resize(member as usize + 1, value);
    }
    match table.get_mut(member as usize) {
        Some(place) => *place = value,
        None => grow(table, member, value),
    }
}

/// One list for each pattern, oldest first.
#[derive(Debug, Default)]
pub(super) struct Chains {
    links: Links,
    ends: HashMap<Pattern, Ends>,
}

impl Chains {
    pub fn first(&self, pattern: &Pattern) -> Option<u32> {
        self.ends.get(pattern).map(|ends| ends.first)
    }

    pub fn push(&mut self, pattern: Pattern, member: u32) {
        self.links
            .insert(self.ends.entry(pattern).or_default(), member, NONE);
    }

    pub fn remove(&mut self, pattern: Pattern, member: u32) {
        if let Entry::Occupied(mut ends) = self.ends.entry(pattern) {
            self.links.remove(ends.get_mut(), member);
            if ends.get().first == NONE {
                ends.remove();
            }
        }
    }

    pub fn clear(&mut self) {
        self.ends.clear();
    }
}
