//! The frames that a peer has yet to acknowledge, kept for another path.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use tautline_transport::Frame;
use zerocopy::{FromBytes, IntoBytes};

use super::wire::{Record, WINDOW, span};

/// A chunk takes frames until it has this many bytes.
const CHUNK: usize = 64 << 10;

/// Empty chunks, which all of an endpoint's logs share. The warmest is used first.
#[derive(Debug, Default)]
pub(super) struct Spare {
    chunks: Vec<Vec<u8>>,
    /// Their capacity, which is what is limited, since one long frame makes a chunk grow for good.
    bytes: usize,
}

impl Spare {
    fn take(&mut self) -> Vec<u8> {
        let chunk = self.chunks.pop().unwrap_or_default();
        self.bytes -= chunk.capacity();
        chunk
    }

    fn keep(&mut self, mut chunk: Vec<u8>) {
        if self.bytes + chunk.capacity() <= WINDOW as usize {
            chunk.clear();
            self.bytes += chunk.capacity();
            self.chunks.push(chunk);
        }
    }
}

#[derive(Debug)]
struct Chunk {
    start: u64,
    bytes: Vec<u8>,
}

#[derive(Debug, Default)]
pub(super) struct Log {
    chunks: VecDeque<Chunk>,
    /// The position of the first thing that is not acknowledged, and of the next frame.
    pub acked: u64,
    pub end: u64,
}

impl Log {
    #[inline]
    pub fn push(&mut self, frame: &Frame<'_>, spare: &mut Spare) {
        let chunk = match self
            .chunks
            .back_mut()
            .filter(|last| last.bytes.len() < CHUNK)
        {
            Some(last) => last,
            None => self.chunks.push_back_mut(Chunk {
                start: self.end,
                bytes: spare.take(),
            }),
        };
        chunk.bytes.extend_from_slice(Record::of(frame).as_bytes());
        if !frame.head.is_empty() {
            chunk.bytes.extend_from_slice(frame.head);
        }
        frame.body.append_to(&mut chunk.bytes);
        self.end += span(frame.kind, frame.payload_len());
    }

    /// Forgets what is before a position, which is not past the end.
    pub fn acknowledge(&mut self, position: u64, spare: &mut Spare) {
        self.acked = self.acked.max(position);
        while self.chunks.get(1).map_or(self.end, |next| next.start) <= self.acked
            && let Some(chunk) = self.chunks.pop_front()
        {
            spare.keep(chunk.bytes);
        }
    }

    /// The frames that end after a position: where each starts, its record, and its bytes with the record's.
    pub fn after(&self, position: u64) -> impl Iterator<Item = (u64, Record, &[u8])> {
        let first = self
            .chunks
            .partition_point(|chunk| chunk.start <= position)
            .saturating_sub(1);
        let frames = self.chunks.range(first..).flat_map(|chunk| {
            let (mut at, mut rest) = (chunk.start, &chunk.bytes[..]);
            std::iter::from_fn(move || {
                let (record, _) = Record::read_from_prefix(rest).ok()?;
                let (start, len) = (at, record.len.get() as usize);
                at += span(record.kind, len);
                Some((start, at, record, rest.split_off(..Record::SIZE + len)?))
            })
        });
        frames.filter_map(move |(start, end, record, bytes)| {
            (end > position).then_some((start, record, bytes))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::frame;
    use super::*;

    #[test]
    fn long_frames_leave_no_more_than_a_window_of_spare_chunks() {
        let (mut log, mut spare, piece) = (Log::default(), Spare::default(), vec![0; 512 << 10]);
        (0..64).for_each(|_| log.push(&frame(Frame::STREAM, 0, &piece), &mut spare));
        log.acknowledge(log.end, &mut spare);
        let kept: usize = spare.chunks.iter().map(Vec::capacity).sum();
        assert!((WINDOW / 2..=WINDOW).contains(&(kept as u64)), "{kept}");
    }
}
