//! Writing work requests, and ringing for them.

use std::io;

use tautline_hw::register::Registers;
use tautline_hw::ring::{Memory, Producer};
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_hw::{Barrier, RingLayout};
use tautline_transport::Frame;
use zerocopy::IntoBytes;

use super::abi::mlx5dv_qp;
use super::spec::{
    self, Atomic, BlueFlameDoorbell, Control, Data, Inline, Opcode, QpRecord, Remote, SendQueue,
};
use crate::rdma::Sge;
use crate::rdma::abi::ibv_qp_cap;
use crate::verbs::spec::limits::MAX_INLINE;
use crate::verbs::{Request, WORD};

/// A request is a run of units, and starts on a block.
const UNIT: usize = Control::SIZE;
const BLOCK: usize = SendQueue::SHAPE
    .variable_slot
    .expect("requests vary in length");
/// Where a frame's word and its payload start in an inline request.
const WORD_AT: usize = Control::SIZE + Inline::SIZE;
const PAYLOAD_AT: usize = WORD_AT + WORD;

/// The register that takes doorbells, or whole requests to spare the NIC a fetch.
#[derive(Debug, Default)]
pub(super) struct BlueFlame {
    /// The address of the half whose turn it is.
    next: usize,
    /// Both halves' addresses, xored.
    toggle: usize,
    /// The bytes that a half takes, which may be none.
    size: usize,
}

impl BlueFlame {
    /// Takes the register of a new queue pair, which must be that of the others.
    pub fn attach(&mut self, rings: &mlx5dv_qp) -> io::Result<()> {
        let (first, size) = (rings.register.expose_provenance(), rings.half as usize);
        if self.next == 0 {
            *self = Self {
                next: first,
                toggle: first ^ (first + size),
                size,
            };
        }
        let is_ours = [self.next, self.next ^ self.toggle].contains(&first) && size == self.size;
        if first == 0 || !(first | size).is_multiple_of(BLOCK) || !is_ours {
            return Err(io::Error::other(
                "libmlx5 gave no usable BlueFlame register of the thread domain",
            ));
        }
        Ok(())
    }

    #[inline(always)]
    fn take_turn(&mut self) -> *mut u8 {
        let half = std::ptr::with_exposed_provenance_mut(self.next);
        self.next ^= self.toggle;
        half
    }

    /// # Safety
    ///
    /// The register must be attached and mapped.
    #[inline(always)]
    unsafe fn ring(&mut self, doorbell: BlueFlameDoorbell) {
        // SAFETY: `attach` checked the address, and the caller vouches for the mapping.
        unsafe {
            Registers::<spec::BlueFlame>::new(self.take_turn(), BLOCK)
                .unwrap_unchecked()
                .write(doorbell)
        }
    }

    /// Copies a request to the NIC, in ascending order as write combining needs.
    ///
    /// # Safety
    ///
    /// As [`ring`](Self::ring). `blocks` must be readable and aligned, and fit in a half.
    #[inline(always)]
    unsafe fn copy(&mut self, blocks: impl Iterator<Item = *mut u8>) {
        let mut to = self.take_turn();
        Barrier::WcFlush.issue();
        for block in blocks {
            // SAFETY: the caller vouches for both ranges.
            unsafe {
                copy_block(to, block);
                to = to.add(BLOCK);
            }
        }
        Barrier::WcFlush.issue();
    }
}

/// # Safety
///
/// Each must be an aligned block.
#[inline(always)]
unsafe fn copy_block(to: *mut u8, from: *const u8) {
    #[cfg(target_arch = "x86_64")]
    for index in 0..BLOCK / UNIT {
        use std::arch::x86_64::__m128i;
        // SAFETY: the caller's promise.
        unsafe {
            (to.cast::<__m128i>().add(index))
                .write_volatile(from.cast::<__m128i>().add(index).read())
        };
    }
    // Arm's processors combine writes reliably only within one instruction.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the caller's promise.
    unsafe {
        std::arch::asm!(
            "ld4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{from}]",
            "st4 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{to}]",
            from = in(reg) from,
            to = in(reg) to,
            out("v0") _,
            out("v1") _,
            out("v2") _,
            out("v3") _,
            options(nostack, preserves_flags),
        );
    }
}

/// One queue pair's send queue.
#[derive(Debug)]
pub struct SendRing {
    ring: Producer<SendQueue>,
    record: Registers<QpRecord>,
    /// A control segment with only the queue pair's number.
    blank: Control,
    /// The start of the last request if the NIC has not been told of it, and otherwise zero.
    unrung: u64,
}

impl SendRing {
    /// # Safety
    ///
    /// The rings must be those of a new queue pair, and be used only while that lives.
    pub(super) unsafe fn new(
        rings: &mlx5dv_qp,
        number: u32,
        wanted: ibv_qp_cap,
    ) -> io::Result<Self> {
        // The depth alone bounds what is in flight, so the ring must hold that many of the longest.
        let longest = (WORD_AT + wanted.max_inline_data as usize).div_ceil(BLOCK);
        if (rings.blocks as usize) < longest * wanted.max_send_wr as usize
            || !rings.ring.addr().is_multiple_of(BLOCK)
        {
            return Err(io::Error::other(
                "libmlx5 gave a send queue that is too short or misaligned",
            ));
        }
        let memory = Memory {
            start: rings.ring,
            slots: rings.blocks,
            stride: rings.stride as usize,
        };
        // SAFETY: the caller vouches for the ring and its record.
        unsafe {
            Ok(Self {
                ring: Producer::new(memory).map_err(io::Error::other)?,
                record: Registers::new(rings.dbrec, size_of::<QpRecord>())
                    .map_err(io::Error::other)?,
                blank: Control::new().with_qpn(number),
                unrung: 0,
            })
        }
    }

    /// # Safety
    ///
    /// The frame must fit inline, the ring must have room, and `register` must be attached to it.
    #[inline(always)]
    pub(super) unsafe fn send_inline(
        &mut self,
        register: &mut BlueFlame,
        immediate: [u8; 4],
        frame: Frame<'_>,
        is_signalled: bool,
        more: bool,
    ) {
        let len = PAYLOAD_AT + frame.payload_len();
        let control = self.control(Opcode::SEND_IMM, len, immediate, is_signalled);
        // SAFETY: the caller makes the same promises.
        unsafe {
            if len <= BLOCK {
                self.submit_block(register, control, more, |block| write_inline(block, frame));
            } else {
                self.submit_long(register, control, frame.word, frame.head, frame.body, more);
            }
        }
    }

    /// # Safety
    ///
    /// `local` must stay valid until the request completes, the ring must have room, and
    /// `register` must be attached to it.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        register: &mut BlueFlame,
        request: Request,
        local: Sge,
        more: bool,
    ) {
        let remote = |address, key| Some(Remote::new().with_address(address).with_rkey(key));
        let operands =
            |operand, compare| Some(Atomic::new().with_operand(operand).with_compare(compare));
        let (opcode, immediate, remote, operands) = match request {
            Request::Send { immediate } => (Opcode::SEND_IMM, immediate, None, None),
            Request::Write { address, key } => (Opcode::WRITE, [0; 4], remote(address, key), None),
            Request::Read { address, key } => (Opcode::READ, [0; 4], remote(address, key), None),
            Request::FetchAdd { address, key, add } => (
                Opcode::FETCH_ADD,
                [0; 4],
                remote(address, key),
                operands(add, 0),
            ),
            Request::CompareSwap {
                address,
                key,
                expected,
                new,
            } => (
                Opcode::COMPARE_SWAP,
                [0; 4],
                remote(address, key),
                operands(new, expected),
            ),
        };
        // To the NIC, a length of zero means 2 GiB.
        let data = (local.len > 0).then(|| data_segment(local));
        let segments: [Option<[u8; UNIT]>; 3] = [
            remote.map(|it| zerocopy::transmute!(it)),
            operands.map(|it| zerocopy::transmute!(it)),
            data.map(|it| zerocopy::transmute!(it)),
        ];
        let control = self.control(
            opcode,
            UNIT * (1 + segments.iter().flatten().count()),
            immediate,
            true,
        );
        let fill = |block: DestBuf<'_>| {
            let mut at = UNIT;
            for segment in segments.into_iter().flatten() {
                put(block, at, segment);
                at += UNIT;
            }
        };
        // SAFETY: the caller makes the same promises.
        unsafe { self.submit_block(register, control, more, fill) };
    }

    /// Rings for what was posted with `more`.
    ///
    /// # Safety
    ///
    /// `register` must be attached to this ring.
    #[inline]
    pub(super) unsafe fn ring(&mut self, register: &mut BlueFlame) {
        let start = std::mem::take(&mut self.unrung);
        if start != 0 {
            // SAFETY: whoever posted the requests vouched for them.
            unsafe {
                self.record.write(self.ring.doorbell());
                register.ring(zerocopy::transmute!(start));
            }
        }
    }

    #[inline(always)]
    fn control(
        &self,
        opcode: Opcode,
        len: usize,
        immediate: [u8; 4],
        is_signalled: bool,
    ) -> Control {
        // Fields that are set in zeros and then merged take fewer instructions than set in place.
        let own = Control::new()
            .with_counter(self.ring.count() as u16)
            .with_opcode(opcode)
            .with_units(len.div_ceil(UNIT) as u8)
            .with_signalled(is_signalled)
            .with_immediate(u32::from_be_bytes(immediate));
        let ([first, second], [number, _]): ([u64; 2], [u64; 2]) =
            (zerocopy::transmute!(own), zerocopy::transmute!(self.blank));
        zerocopy::transmute!([first | number, second])
    }

    /// # Safety
    ///
    /// As [`post`](Self::post).
    #[inline(always)]
    unsafe fn submit_block(
        &mut self,
        register: &mut BlueFlame,
        control: Control,
        more: bool,
        fill: impl FnOnce(DestBuf<'_>),
    ) {
        // SAFETY: the caller has counted room.
        let [block, _] = unsafe { self.ring.claim(1) };
        // SAFETY: a claim is at least a block long.
        let block = unsafe { DestBuf::from_raw(block.as_ptr(), BLOCK) };
        put(block, 0, control);
        fill(block);
        // SAFETY: the caller makes the same promises.
        unsafe { self.announce(register, control, more, BLOCK, [block.as_ptr()].into_iter()) };
    }

    /// Posts an inline request of several blocks, which may wrap past the ring's end.
    ///
    /// # Safety
    ///
    /// As [`send_inline`](Self::send_inline).
    #[inline(never)]
    unsafe fn submit_long(
        &mut self,
        register: &mut BlueFlame,
        control: Control,
        word: u64,
        head: &[u8],
        body: SourceBuf<'_>,
        more: bool,
    ) {
        let frame = Frame {
            kind: 0,
            word,
            head,
            body,
        };
        let len = PAYLOAD_AT + frame.payload_len();
        let blocks = len.div_ceil(BLOCK);
        // SAFETY: the caller has counted room.
        let [ahead, wrapped] = unsafe { self.ring.claim(blocks as u32) };
        if len <= ahead.len() {
            write_inline(ahead, frame);
        } else {
            let mut request = [0; WORD_AT + MAX_INLINE];
            let request = DestBuf::from(&mut request[..]).take(len);
            write_inline(request, frame);
            wrapped.copy_from(
                request
                    .as_source()
                    .skip(ahead.copy_from(request.as_source())),
            );
        }
        put(ahead, 0, control);
        let (ahead, before_end, wrapped) = (ahead.as_ptr(), ahead.len(), wrapped.as_ptr());
        let starts =
            (0..blocks * BLOCK)
                .step_by(BLOCK)
                .map(|at| match at.checked_sub(before_end) {
                    None => ahead.wrapping_add(at),
                    Some(at) => wrapped.wrapping_add(at),
                });
        // SAFETY: the caller makes the same promises.
        unsafe { self.announce(register, control, more, blocks * BLOCK, starts) };
    }

    /// Tells the NIC of the request just written, whose `blocks` hold `len` bytes.
    ///
    /// # Safety
    ///
    /// As [`post`](Self::post).
    #[inline(always)]
    unsafe fn announce(
        &mut self,
        register: &mut BlueFlame,
        control: Control,
        more: bool,
        len: usize,
        blocks: impl Iterator<Item = *mut u8>,
    ) {
        let [start, _]: [u64; 2] = zerocopy::transmute!(control);
        // SAFETY: the caller vouches for the request and the register.
        unsafe {
            // BlueFlame is for one request alone.
            if !more && self.unrung == 0 && len <= register.size && control.units() > 1 {
                self.record.write(self.ring.doorbell());
                register.copy(blocks);
            } else {
                self.unrung = start;
                if !more {
                    self.ring(register);
                }
            }
        }
    }
}

/// Names registered memory.
#[inline(always)]
pub(super) fn data_segment(piece: Sge) -> Data {
    Data::new()
        .with_length(piece.len)
        .with_lkey(piece.key)
        .with_address(piece.address)
}

/// Writes all of an inline request but its control segment.
#[inline(always)]
fn write_inline(request: DestBuf<'_>, frame: Frame<'_>) {
    put(
        request,
        Control::SIZE,
        Inline::new()
            .with_marker(true)
            .with_length((WORD + frame.payload_len()) as u32),
    );
    put(request, WORD_AT, frame.word.to_le_bytes());
    frame.copy_to(request.skip(PAYLOAD_AT));
}

/// Stores a value in a request that the NIC has not been told of.
#[inline(always)]
fn put<T: IntoBytes>(request: DestBuf<'_>, at: usize, value: T) {
    if let Some(place) = request.range(at, size_of::<T>()) {
        // SAFETY: the place is in the view, and nobody else looks at it before the doorbell.
        unsafe { place.as_ptr().cast::<T>().write_unaligned(value) };
    }
}
