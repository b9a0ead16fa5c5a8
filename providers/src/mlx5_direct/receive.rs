//! The shared receive queue and the completion queue.

use std::io;

use tautline_hw::register::Registers;
use tautline_hw::ring::{Consumer, Memory};
use tautline_hw::shared::SourceBuf;

use super::abi::{mlx5dv_cq, mlx5dv_srq};
use super::send::data_segment;
use super::spec::{
    self, CompletionQueue, CqPage, CqPageArm, CqRecord, CqRecordArmed, Data, Link, Outcome,
    Scatter, SrqRecord, SrqRecordPosted, Syndrome,
};
use crate::rdma::Buffers;
use crate::verbs::spec::limits::BUFFER_SIZE;
use crate::verbs::{Completion, Failure};

#[repr(C)]
struct Receive {
    link: Link,
    data: Data,
}

/// The shared receive queue: a list that the NIC takes from at its head.
///
/// Entry `n` always names buffer `n`, so posting one again only links it to the tail. The tail
/// itself is held back, since the NIC reads an entry's link when it takes the entry.
#[derive(Debug)]
pub(super) struct ReceiveList {
    entries: *mut Receive,
    record: Registers<SrqRecord>,
    count: u16,
    tail: u16,
    posted: u16,
}

// SAFETY: the ring belongs to no thread.
unsafe impl Send for ReceiveList {}

impl ReceiveList {
    /// Posts the first `count` buffers.
    ///
    /// # Safety
    ///
    /// The ring must be that of a new queue, and be used only while that and `buffers` live.
    pub unsafe fn new(ring: mlx5dv_srq, buffers: &Buffers, count: u16) -> io::Result<Self> {
        if ring.stride as usize != size_of::<Receive>()
            || ring.head != 0
            || (ring.tail as usize) < usize::from(count) - 1
        {
            return Err(io::Error::other(
                "libmlx5 gave a shared receive queue of an unknown shape",
            ));
        }
        let entries = ring.buf.cast::<Receive>();
        // SAFETY: the caller vouches for the ring, which has at least these entries, and its record.
        unsafe {
            for index in 0..count {
                let data = data_segment(buffers.piece(index, BUFFER_SIZE));
                entries.add(index.into()).write(Receive {
                    link: Link::new(),
                    data,
                });
            }
            let record =
                Registers::new(ring.dbrec, size_of::<SrqRecord>()).map_err(io::Error::other)?;
            let mut list = Self {
                entries,
                record,
                count,
                tail: 0,
                posted: 0,
            };
            (1..count).for_each(|index| list.append(index));
            Ok(list)
        }
    }

    /// # Safety
    ///
    /// Nobody may be using the buffer.
    #[inline(always)]
    pub unsafe fn append(&mut self, buffer: u16) {
        if buffer < self.count {
            self.posted = self.posted.wrapping_add(1);
            // SAFETY: the tail is an entry of the ring, which the NIC gets only by the record.
            unsafe {
                (*self.entries.add(self.tail.into())).link = Link::new().with_next(buffer);
                self.record
                    .write(SrqRecordPosted::new().with_count(self.posted));
            }
            self.tail = buffer;
        }
    }
}

/// The completion queue.
#[derive(Debug)]
pub(super) struct CompletionRing {
    ring: Consumer<CompletionQueue>,
    record: Registers<CqRecord>,
    page: Registers<CqPage>,
    number: u32,
    events: u8,
}

impl CompletionRing {
    /// # Safety
    ///
    /// The ring must be that of a new queue, and be used only while that lives.
    pub unsafe fn new(ring: mlx5dv_cq) -> io::Result<Self> {
        let memory = Memory {
            start: ring.buf,
            slots: ring.cqe_cnt,
            stride: ring.cqe_size as usize,
        };
        // SAFETY: the caller vouches for the ring and its record. The page is the context's.
        unsafe {
            Ok(Self {
                ring: Consumer::new(memory).map_err(io::Error::other)?,
                record: Registers::new(ring.dbrec, size_of::<CqRecord>())
                    .map_err(io::Error::other)?,
                page: Registers::new(ring.cq_uar, size_of::<CqPage>()).map_err(io::Error::other)?,
                number: ring.cqn,
                events: 0,
            })
        }
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.ring.is_ready()
    }

    #[inline(always)]
    pub fn take<'a>(&'a mut self, buffers: &'a Buffers) -> Option<Completion<'a>> {
        let (entry, slot) = self.ring.peek()?;
        // SAFETY: the NIC cannot come round to this slot again while a buffer is out, as the queue
        // has an entry for everything that can complete.
        let slot = unsafe { SourceBuf::from_raw(slot.as_ptr(), slot.len()) };
        self.ring.advance();
        // SAFETY: as above.
        unsafe { self.record.write(self.ring.doorbell()) };
        let (pair, buffer) = (entry.qpn(), entry.counter());
        Some(match entry.outcome() {
            outcome @ (Outcome::RECEIVED_IMM | Outcome::RECEIVED | Outcome::RECEIVED_WRITE_IMM) => {
                let bytes = match entry.scatter() {
                    Scatter::IN_ENTRY => slot.skip(
                        slot.len() - spec::Completion::SIZE + spec::Completion::PAYLOAD.offset,
                    ),
                    Scatter::BEFORE_ENTRY => slot,
                    _ => buffers.get(buffer).as_source(),
                };
                let immediate =
                    (outcome == Outcome::RECEIVED_IMM).then_some(entry.immediate().to_be_bytes());
                Completion::Received {
                    pair,
                    buffer,
                    immediate,
                    bytes: bytes.take(entry.length() as usize),
                }
            }
            Outcome::SENT => Completion::Done { pair },
            outcome => {
                let buffer = (outcome == Outcome::RECEIVE_ERROR).then_some(buffer);
                Completion::Failed {
                    pair,
                    buffer,
                    failure: failure(entry.syndrome(), entry.vendor_syndrome()),
                }
            }
        })
    }

    pub fn arm(&mut self) {
        let (events, count) = (self.events, self.ring.count() as u32);
        // SAFETY: an event touches no memory of ours.
        unsafe {
            self.record
                .write(CqRecordArmed::new().with_events(events).with_count(count));
            self.page.write(
                CqPageArm::new()
                    .with_events(events)
                    .with_count(count)
                    .with_cqn(self.number),
            );
        }
    }

    /// The NIC heeds only a request that counts the events so far.
    pub fn note_event(&mut self) {
        self.events = self.events.wrapping_add(1);
    }
}

#[cold]
fn failure(syndrome: Syndrome, vendor: u8) -> Failure {
    match syndrome {
        Syndrome::FLUSHED => Failure::Flushed,
        Syndrome::LOCAL_LENGTH => Failure::TooLong,
        Syndrome::REMOTE_ACCESS => Failure::Forbidden,
        Syndrome::REMOTE_INVALID_REQUEST => Failure::Invalid,
        Syndrome::RETRIES_EXHAUSTED => Failure::Unanswered,
        Syndrome(other) => Failure::Other(other.into(), vendor.into()),
    }
}
