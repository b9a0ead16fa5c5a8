//! Which of a publisher's buffers it may write to.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use super::roster::Roster;
use super::terms::Shape;

#[derive(Debug)]
pub(super) struct Pool {
    shape: Shape,
    free: Vec<u32>,
    /// The buffers from this one on have never been used.
    fresh: u32,
    /// The buffers of the latest messages, oldest first. The last `depth` are in the ring.
    published: VecDeque<u32>,
    /// Buffers that have left the ring while a subscriber held them, by their messages.
    held: Vec<(u64, u32)>,
    /// The cursors that are behind the ring.
    behind: Vec<u64>,
}

impl Pool {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            free: Vec::with_capacity(shape.batch() + shape.max_subscribers),
            fresh: 0,
            published: VecDeque::with_capacity(shape.depth + shape.batch() + shape.max_subscribers),
            held: Vec::with_capacity(shape.batch() + 2 * shape.max_subscribers),
            behind: Vec::with_capacity(shape.max_subscribers),
        }
    }

    /// The buffer for the message `head`. No subscriber holds it.
    #[inline(always)]
    pub fn next(&mut self, head: u64, roster: &Roster) -> usize {
        loop {
            match self.peek() {
                Some(buffer) => return buffer,
                None => self.refill(head, |show| roster.each_cursor(show)),
            }
        }
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<usize> {
        self.free.last().map(|buffer| *buffer as usize)
    }

    /// The buffer that [`Pool::next`] gave has been published.
    #[inline(always)]
    pub fn advance(&mut self) {
        if let Some(buffer) = self.free.pop() {
            self.published.push_back(buffer);
        }
    }

    #[cold]
    fn refill(&mut self, head: u64, each_cursor: impl FnOnce(&mut dyn FnMut(u64))) {
        let oldest = head.saturating_sub(self.shape.depth as u64);
        self.behind.clear();
        each_cursor(&mut |cursor| self.behind.extend((cursor < oldest).then_some(cursor)));
        self.behind.sort_unstable();
        let retired = self.published.len().saturating_sub(self.shape.depth);
        let sequences = oldest - retired as u64..oldest;
        let mut cursors = self.behind.iter().copied().peekable();
        let mut stays = |&(sequence, buffer): &(u64, u32)| {
            while cursors.next_if(|cursor| *cursor < sequence).is_some() {}
            let is_held = cursors.peek() == Some(&sequence);
            if !is_held {
                self.free.push(buffer);
            }
            is_held
        };
        self.held.retain(&mut stays);
        self.held
            .extend(sequences.zip(self.published.drain(..retired)).filter(stays));
        while self.free.len() < self.shape.batch() {
            self.free.push(self.fresh);
            self.fresh += 1;
        }
        // Rising addresses suit the processor's prefetching.
        self.free.reverse();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_buffer_is_lent_while_it_is_queued_or_held_and_they_never_run_out() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (depth, max_subscribers) = (random.usize(1..9), random.usize(1..9));
            let max_len = random.usize(200_000..2_000_000);
            let shape = Shape {
                depth,
                max_subscribers,
                max_len,
                ..Shape::default()
            };
            let (mut pool, mut buffers) = (Pool::new(shape), Vec::new());
            let mut cursors = vec![0; max_subscribers];
            for head in 0..500u64 {
                if pool.peek().is_none() {
                    pool.refill(head, |show| cursors.iter().copied().for_each(show));
                }
                let (buffer, oldest) = (pool.peek().unwrap(), head.saturating_sub(depth as u64));
                assert!(buffer < shape.buffers(), "seed {seed}");
                let mut in_use = (oldest..head).chain(cursors.iter().copied());
                assert!(
                    in_use.all(|it| buffers.get(it as usize) != Some(&buffer)),
                    "seed {seed}"
                );
                if let Some(cursor) = cursors.get_mut(random.usize(..4 * max_subscribers)) {
                    *cursor = random.u64(oldest.max(*cursor)..=head);
                }
                pool.advance();
                buffers.push(buffer);
            }
        }
    }
}
