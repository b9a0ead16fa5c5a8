//! A first-in, first-out line whose fast paths always inline.
//!
//! `VecDeque` pushes out of line, where copying a value that was just stored in parts stalls.

#[derive(Debug)]
pub(super) struct Line<T> {
    /// Those in line are at `head..tail`.
    places: Vec<T>,
    head: usize,
    tail: usize,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self {
            places: Vec::new(),
            head: 0,
            tail: 0,
        }
    }
}

impl<T: Copy> Line<T> {
    pub fn as_slice(&self) -> &[T] {
        &self.places[self.head..self.tail]
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tail == 0
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.places.get(self.head).filter(|_| !self.is_empty())
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        match self.places.get_mut(self.tail) {
            Some(place) => *place = value,
            None => {
                std::hint::cold_path();
                self.reclaim_front();
                self.places.truncate(self.tail);
                self.places.resize(2 * self.tail + 1, value);
            }
        }
        self.tail += 1;
    }

    #[inline(never)]
    fn reclaim_front(&mut self) {
        self.places.copy_within(self.head..self.tail, 0);
        (self.head, self.tail) = (0, self.tail - self.head);
    }

    /// The line must not be empty.
    #[inline(always)]
    pub fn pop_front(&mut self) {
        self.head += 1;
        if self.head == self.tail {
            self.clear();
        }
    }

    /// Takes out the one that has `at` others ahead of it, moving the shorter side.
    pub fn remove(&mut self, at: usize) -> T {
        let (value, at) = (self.as_slice()[at], self.head + at);
        if at - self.head < self.tail - at {
            self.places.copy_within(self.head..at, self.head + 1);
            self.pop_front();
        } else {
            self.places.copy_within(at + 1..self.tail, at);
            self.tail -= 1;
        }
        value
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        (self.head, self.tail) = (0, 0);
    }
}
