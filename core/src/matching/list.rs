//! Doubly linked lists of small numbers, which allocate only to grow.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

pub(super) const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ends {
    pub first: u32,
    last: u32,
}

impl Ends {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }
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
pub(crate) struct Links(Vec<Node>);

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

    #[inline(always)]
    pub fn push(&mut self, ends: &mut Ends, member: u32) {
        let previous = std::mem::replace(&mut ends.last, member);
        match self.0.get_mut(previous as usize) {
            Some(link) => link.next = member,
            None => ends.first = member,
        }
        let next = NONE;
        set(&mut self.0, member, Node { previous, next });
    }

    /// Puts `member` ahead of the first that `is_later`, or last.
    pub fn insert_in_order(
        &mut self,
        ends: &mut Ends,
        member: u32,
        is_later: impl Fn(u32) -> bool,
    ) {
        let Some(next) = self.iter(ends.first).find(|other| is_later(*other)) else {
            return self.push(ends, member);
        };
        let previous = std::mem::replace(&mut self.0[next as usize].previous, member);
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

/// A place in a table that grows to hold it.
#[inline(always)]
pub(super) fn place<T: Copy + Default>(table: &mut Vec<T>, member: u32) -> &mut T {
    if member as usize >= table.len() {
        set(table, member, T::default());
    }
    &mut table[member as usize]
}

/// One list for each key, oldest first.
#[derive(Debug)]
pub(super) struct Chains<K> {
    links: Links,
    ends: HashMap<K, Ends>,
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Self {
            links: Links::default(),
            ends: HashMap::default(),
        }
    }
}

impl<K: Copy + Eq + Hash> Chains<K> {
    pub fn first(&self, key: &K) -> Option<u32> {
        self.ends.get(key).map(|ends| ends.first)
    }

    pub fn push(&mut self, key: K, member: u32) {
        self.links.push(self.ends.entry(key).or_default(), member);
    }

    pub fn insert_in_order(&mut self, key: K, member: u32, is_later: impl Fn(u32) -> bool) {
        self.links
            .insert_in_order(self.ends.entry(key).or_default(), member, is_later);
    }

    pub fn remove(&mut self, key: K, member: u32) {
        if let Entry::Occupied(mut ends) = self.ends.entry(key) {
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
