//! A first-in, first-out line whose fast paths always inline.
//!
//! `VecDeque` pushes out of line, where copying a value that was just stored in parts stalls.

#[derive(Debug)]
pub(crate) struct Line<T> {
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

impl<T: Copy + Default> Line<T> {
    #[inline(always)]
    pub fn as_slice(&self) -> &[T] {
        &self.places[self.head..self.tail]
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tail == 0
    }

    #[inline(always)]
    pub fn front(&self) -> Option<T> {
        self.places
            .get(self.head)
            .filter(|_| !self.is_empty())
            .copied()
    }

    /// The one that has `at` others ahead of it.
    #[inline(always)]
    pub fn get(&self, at: usize) -> &T {
        &self.places[self.head + at]
    }

    /// Whether `push` can do without moving anything.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.tail < self.places.len()
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        loop {
            if let Some(place) = self.places.get_mut(self.tail) {
                *place = value;
                return self.tail += 1;
            }
            self.make_room();
        }
    }

    #[cold]
    #[inline(never)]
    fn make_room(&mut self) {
        self.places.copy_within(self.head..self.tail, 0);
        (self.head, self.tail) = (0, self.tail - self.head);
        self.places.resize(2 * self.tail + 1, T::default());
    }

    /// The line must be at least that long.
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        self.head += count;
        if self.head == self.tail {
            self.clear();
        }
    }

    /// Takes out the one that has `at` others ahead of it, moving the shorter side.
    pub fn remove(&mut self, at: usize) -> T {
        let (value, at) = (self.as_slice()[at], self.head + at);
        if at - self.head < self.tail - at {
            self.places.copy_within(self.head..at, self.head + 1);
            self.advance(1);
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
