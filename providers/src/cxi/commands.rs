//! A command queue, with its doorbell and its low-latency windows.

use std::ptr::with_exposed_provenance_mut;

use tautline_hw::ring::{Memory, Producer};
use tautline_hw::{Barrier, Registers};
use tautline_transport::{Busy, OpenError};

use super::library::{SLOT, unusable};
use super::spec::limits::{MAX_COMMAND, WINDOW_BYTES};
use super::spec::{
    CommandQueueInfo, CommandStatus, CommandStatusWord, Commands, Launch, LaunchWritePointer,
};

/// A command's `size_code`.
#[inline(always)]
pub const fn size_code(len: usize) -> u8 {
    (len / 32).trailing_zeros() as u8
}

/// A transmit or a target queue.
pub struct CommandQueue {
    ring: Producer<Commands>,
    launch: Registers<Launch>,
    status: Registers<CommandStatus>,
    start: *const u8,
    /// For commands of one slot, and of two.
    windows: [*mut u8; 2],
    /// The slots that the NIC has been told of.
    announced: u64,
    /// The offset and the length of the last command.
    last: (usize, usize),
}

// SAFETY: the mappings belong to no thread.
unsafe impl Send for CommandQueue {}

impl CommandQueue {
    /// # Safety
    ///
    /// `info` must describe a new queue, which outlives the result's use.
    pub unsafe fn new(info: CommandQueueInfo) -> Result<Self, OpenError> {
        let pointer = |address| with_exposed_provenance_mut::<u8>(address as usize);
        let start = pointer(info.start());
        let memory = Memory {
            start,
            slots: info.slots(),
            stride: SLOT,
        };
        if !(info.slots() as usize).is_multiple_of(MAX_COMMAND / SLOT) {
            return Err(unusable("a command could straddle its end"));
        }
        // SAFETY: the caller vouches for the addresses, and the NIC reads nothing until it is told.
        unsafe {
            Ok(Self {
                ring: Producer::new(memory).map_err(unusable)?,
                launch: Registers::new(pointer(info.doorbell()), LaunchWritePointer::SIZE)
                    .map_err(unusable)?,
                status: Registers::new(start, SLOT).map_err(unusable)?,
                start,
                windows: [info.window_64(), info.window_128()].map(pointer),
                announced: 0,
                last: (0, 0),
            })
        }
    }

    /// Queues a command of one, two or four slots.
    ///
    /// # Safety
    ///
    /// Any memory that the command names must be the NIC's to use.
    #[inline(always)]
    pub unsafe fn push(&mut self, command: &[u8]) -> Result<(), Busy> {
        let padding = self.ring.offset().wrapping_neg() & (command.len() - 1) & !(SLOT - 1);
        let slots = ((padding + command.len()) / SLOT) as u32;
        if self.ring.free() < slots {
            self.reclaim(slots)?;
        }
        if padding > 0 {
            let no_ops = &[0; MAX_COMMAND][..padding];
            self.ring.push_parts([no_ops]).map_err(|_| Busy)?;
        }
        self.last = (self.ring.offset(), command.len());
        self.ring.push_parts([command]).map_err(|_| Busy)
    }

    #[cold]
    fn reclaim(&mut self, slots: u32) -> Result<(), Busy> {
        let read = usize::from(self.status.read::<CommandStatusWord>().slot()) * SLOT;
        if self.ring.release_to_offset(read).is_ok() && self.ring.free() >= slots {
            return Ok(());
        }
        self.ring_doorbell();
        Err(Busy)
    }

    /// Has the NIC fetch what was queued.
    #[inline(always)]
    pub fn ring_doorbell(&mut self) {
        if self.has_news() {
            self.announced = self.ring.count();
            // SAFETY: `push`'s callers vouched for the commands.
            unsafe { self.launch.write(self.ring.doorbell()) };
        }
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.announced != self.ring.count()
    }

    /// As [`ring_doorbell`](Self::ring_doorbell), but spares the NIC the fetch of a lone, short
    /// command. That pays only while the NIC is idle.
    #[inline(always)]
    pub fn hand_over(&mut self) {
        let (offset, len) = self.last;
        let is_alone = self.announced + (len / SLOT) as u64 == self.ring.count();
        // Write-combining is broken on some Arm hosts, and HPE warns against the windows there.
        if cfg!(target_arch = "aarch64") || !is_alone || len > 2 * SLOT {
            return self.ring_doorbell();
        }
        self.announced = self.ring.count();
        Barrier::WcFlush.issue();
        let window = self.windows[usize::from(len > SLOT)];
        for at in (offset..offset + len).step_by(SLOT) {
            // SAFETY: the command lies in the queue at a multiple of its length, and so also fits the
            // window. `push`'s caller vouched for it.
            unsafe {
                let words = self.start.add(at).cast::<[u64; SLOT / 8]>().read();
                let to = window.add(at % WINDOW_BYTES).cast::<u64>();
                for (index, word) in words.into_iter().enumerate() {
                    to.add(index).write_volatile(word);
                }
            }
        }
        Barrier::WcFlush.issue();
    }
}
