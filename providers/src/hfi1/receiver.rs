//! Receiving: headers from the header queue, and longer bodies from the eager buffers.

use tautline_hw::Registers;
use tautline_hw::ring::{Consumer, Memory};
use tautline_hw::shared::SourceBuf;
use tautline_transport::OpenError;
use tautline_transport::datagram::{Arrivals, MIN_BODY};
use zerocopy::IntoBytes;

use super::context::{Context, unusable};
use super::packet::{BLOCK, CRC, DWORD, PBC, Path};
use super::spec::{HeaderQueue, Opcode, Packet, Receipt, ReceiveType, User, UserEagerHead, limits};

/// The receive context.
pub struct Receiver {
    queue: Consumer<HeaderQueue>,
    registers: Registers<User>,
    eager: Eager,
    /// The eager buffer that the NIC was last told is in use.
    eager_head: u16,
    /// The entries to read before the NIC is told next, and between two such times.
    until_release: u16,
    batch: u16,
}

/// The eager buffers, which lie end to end.
struct Eager {
    /// `'static` stands for the life of the context.
    memory: SourceBuf<'static>,
    size: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Eager {}

impl Receiver {
    /// # Safety
    ///
    /// The receive context must be empty, must outlive the receiver's use, and must have no other.
    pub unsafe fn new(context: &Context) -> Result<Self, OpenError> {
        let info = context.info();
        let memory = Memory {
            start: context.headers.start(),
            slots: info.headers().into(),
            stride: info.header_size().into(),
        };
        let size = info.eager_size() as usize;
        let eager_len = usize::from(info.eager_buffers()) * size;
        let batch = (info.headers() / 4).clamp(1, limits::HEAD_BATCH as u16);
        // SAFETY: the regions were mapped with these lengths, and the caller vouches for their use.
        unsafe {
            Ok(Self {
                queue: Consumer::new(memory).map_err(unusable)?,
                registers: context.registers.registers(0)?,
                eager: Eager {
                    memory: SourceBuf::from_raw(context.eager.start(), eager_len),
                    size,
                },
                eager_head: 0,
                until_release: batch,
                batch,
            })
        }
    }

    #[inline(always)]
    pub fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let mut budget = limits::POLL_BUDGET;
        while budget > 0
            && let Some((receipt, entry)) = self.queue.peek()
        {
            if deliver(receipt, entry, &self.eager, arrivals).is_none() {
                arrivals.rejected();
            }
            // A damaged packet holds its place in a buffer too.
            if receipt.has_payload() && !receipt.no_buffer() {
                self.leave_buffers_before(receipt.eager_index());
            }
            self.queue.advance();
            self.until_release -= 1;
            if self.until_release == 0 {
                self.release();
            }
            budget -= 1;
        }
        budget < limits::POLL_BUDGET
    }

    /// Gives the NIC every entry that has been read.
    #[inline]
    pub fn release(&mut self) {
        self.until_release = self.batch;
        // With a count of zero, only the driver's optional timer would raise an interrupt.
        let head = self.queue.doorbell().with_packets_per_interrupt(1);
        // SAFETY: the NIC will write only to the queue, of which no view is in use.
        unsafe { self.registers.write(head) };
    }

    /// Packets share a buffer, so one is free only when a packet has landed in the next.
    #[inline(always)]
    fn leave_buffers_before(&mut self, index: u16) {
        if index != self.eager_head {
            self.eager_head = index;
            let head = UserEagerHead::new().with_value(index.into());
            // SAFETY: the NIC will write only to the eager buffers, of which no view is in use.
            unsafe { self.registers.write(head) };
        }
    }
}

/// Hands over the packet of a queue entry, unless it is damaged or not ours.
#[inline(always)]
fn deliver(
    receipt: Receipt,
    entry: SourceBuf<'_>,
    eager: &Eager,
    arrivals: &mut impl Arrivals<Path>,
) -> Option<()> {
    if receipt.errors() != 0 || receipt.kind() != ReceiveType::EAGER {
        return None;
    }
    let start = usize::from(receipt.header_dword()) * DWORD;
    let (headers, _) = entry
        .range(start, BLOCK - PBC)?
        .read::<[u8; BLOCK - PBC]>()?;
    let mut packet = Packet::new();
    packet.as_mut_bytes()[PBC..].copy_from_slice(&headers);
    if packet.opcode() != Opcode::TAUTLINE {
        return None;
    }
    let carried = if receipt.has_payload() {
        let len = (usize::from(receipt.wire_dwords()) * DWORD).checked_sub(BLOCK - PBC + CRC)?;
        let buffer = usize::from(receipt.eager_index()) * eager.size;
        (eager.memory).range(buffer + usize::from(receipt.eager_block()) * BLOCK, len)?
    } else {
        entry.range(
            start + Packet::SHORT_BODY.offset - PBC,
            Packet::SHORT_BODY.size,
        )?
    };
    let body = carried.range(0, packet.body_len().into())?;
    arrivals.packet(packet.header(), body, || {
        Some(Path {
            lid: packet.from_lid(),
            context: packet.from_context(),
            max_body: MIN_BODY,
        })
    });
    Some(())
}
