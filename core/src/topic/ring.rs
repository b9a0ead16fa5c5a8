//! The memory that a publisher writes and its subscribers read: a ring of slots, and the buffers that
//! they name. Once the publisher has mapped it, a seal keeps everyone else from writing there.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use tautline_hw::shared::{DestBuf, Mapping};
use tautline_transport::os::grow_memory_file;

use super::terms::{LINE, Shape};

/// Keeps a value out of its neighbours' pair of cache lines.
#[derive(Debug)]
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub T);

#[derive(Debug)]
#[repr(C)]
pub(super) struct Header {
    /// The next message's sequence number. Only a subscriber that has been lapped reads it.
    head: Apart<AtomicU64>,
    /// What subscribers sleep on.
    pub wakes: AtomicU32,
    closed: AtomicU32,
    /// Whether the publisher waits for a subscriber to move on.
    pub is_waiting: AtomicU32,
}

#[repr(C)]
struct Slot {
    /// [`stamp`] of the message here, or one less while it is being written.
    stamp: AtomicU64,
    /// Its buffer's number, and in the low half its length.
    place: AtomicU64,
}

#[inline(always)]
fn stamp(sequence: u64) -> u64 {
    2 * (sequence + 1)
}

/// What a slot says of one message.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Found {
    NotYet,
    At { buffer: usize, len: usize },
    Overwritten,
}

/// A subscriber's pages are read-only, so every load of them is relaxed, and ordered by fences.
#[derive(Debug)]
pub(super) struct Ring {
    mapping: Mapping,
    pub shape: Shape,
    stride: usize,
    buffers_at: usize,
}

impl Ring {
    fn map(shape: Shape, map: impl FnOnce(usize) -> io::Result<Mapping>) -> io::Result<Self> {
        let slots_end = size_of::<Header>() + shape.depth * size_of::<Slot>();
        let (buffers_at, stride) = (slots_end.next_multiple_of(2 * LINE), shape.stride());
        let mapping = map(buffers_at + shape.buffers() * stride)?;
        Ok(Self {
            mapping,
            shape,
            stride,
            buffers_at,
        })
    }

    /// The publisher's ring, and the file for its subscribers. The shape must have been checked.
    pub fn create(shape: Shape) -> io::Result<(Self, OwnedFd)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = memfd_create(c"tautline-topic", flags)?;
        let ring = Self::map(shape, |len| {
            grow_memory_file(&file, len as u64)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
            Mapping::sealed(&file, 0, len)
        })?;
        fcntl_add_seals(&file, SealFlags::FUTURE_WRITE | SealFlags::SEAL)?;
        Ok((ring, file))
    }

    /// A subscriber's ring.
    pub fn open(shape: Shape, file: impl AsFd) -> io::Result<Self> {
        // SAFETY: only a publisher stores to a ring, and to the one that it has created.
        Self::map(shape, |len| unsafe { Mapping::read_only(file, len) })
    }

    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: the mapping starts on a page, with a header, whose atomics hold any bits.
        unsafe { &*self.mapping.view().as_ptr().cast() }
    }

    #[inline(always)]
    fn slot(&self, sequence: u64) -> &Slot {
        let slots = std::ptr::from_ref(self.header()).addr() + size_of::<Header>();
        let slots = self.mapping.view().as_ptr().with_addr(slots).cast::<Slot>();
        // SAFETY: `depth` slots follow the header, and their atomics hold any bits.
        unsafe { &*slots.add((sequence % self.shape.depth as u64) as usize) }
    }

    /// All the buffers, one after the other.
    #[inline(always)]
    pub fn buffers(&self) -> DestBuf<'_> {
        self.mapping.view().skip(self.buffers_at)
    }

    #[inline(always)]
    pub fn offset_of(&self, buffer: usize) -> usize {
        buffer * self.stride
    }

    /// The start of a buffer, unless there is no such buffer or it is shorter.
    #[inline(always)]
    pub fn buffer(&self, buffer: usize, len: usize) -> Option<DestBuf<'_>> {
        let bytes = self.buffers().range(self.offset_of(buffer), len);
        bytes.filter(|_| len <= self.shape.max_len)
    }

    pub fn head(&self) -> u64 {
        let head = self.header().head.0.load(Relaxed);
        fence(Acquire);
        head
    }

    #[inline(always)]
    pub fn write(&self, sequence: u64, buffer: usize, len: usize) {
        let slot = self.slot(sequence);
        // Each of these pairs with the fence after a load in `find`.
        slot.stamp.store(stamp(sequence) - 1, Release);
        slot.place
            .store((buffer as u64) << 32 | len as u64, Release);
        slot.stamp.store(stamp(sequence), Release);
        self.header().head.0.store(sequence + 1, Release);
    }

    #[inline(always)]
    pub fn find(&self, sequence: u64) -> Found {
        let slot = self.slot(sequence);
        if slot.stamp.load(Relaxed) < stamp(sequence) {
            return Found::NotYet;
        }
        fence(Acquire);
        let place = slot.place.load(Relaxed);
        fence(Acquire);
        if slot.stamp.load(Relaxed) != stamp(sequence) {
            fence(Acquire);
            return Found::Overwritten;
        }
        Found::At {
            buffer: (place >> 32) as usize,
            len: place as u32 as usize,
        }
    }

    pub fn close(&self) {
        self.header().closed.store(1, Release);
    }

    /// Once this is true, every message can be found.
    #[inline]
    pub fn is_closed(&self) -> bool {
        let is_closed = self.header().closed.load(Relaxed) != 0;
        fence(Acquire);
        is_closed
    }
}
