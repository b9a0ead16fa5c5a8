//! The AF_XDP socket on one queue of an interface: its frames and its four rings.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags, XDP_PGOFF_RX_RING, XDP_PGOFF_TX_RING,
    XDP_UMEM_PGOFF_COMPLETION_RING, XDP_UMEM_PGOFF_FILL_RING, XdpOptionsFlags, XdpRingFlags,
    XdpRingOffset, XdpUmemReg, XdpUmemRegFlags,
};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use tautline_hw::Entry;
use tautline_hw::ring::{IndexConsumer, IndexProducer, Indices, Memory};
use tautline_hw::shared::{DestBuf, Mapping, SourceBuf};
use tautline_transport::Busy;

use super::spec::limits::RECEIVE_BATCH;
use super::spec::{Buffer, Completion, Descriptor, Fill, Receive, Transmit};

/// How many frames a queue has for each direction, and how long each is. All are powers of two,
/// except that a queue which only receives has 0 to transmit.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub frame: usize,
    pub receive: u32,
    pub transmit: u32,
}

/// The pages of one ring.
#[derive(Debug)]
struct Pages {
    start: *mut u8,
    len: usize,
    offsets: XdpRingOffset,
    slots: u32,
    stride: usize,
}

// SAFETY: the pages belong to no thread.
unsafe impl Send for Pages {}

impl Pages {
    fn map<E: Entry>(
        socket: &OwnedFd,
        at: u64,
        offsets: XdpRingOffset,
        slots: u32,
    ) -> io::Result<Self> {
        let len = offsets.desc as usize + slots as usize * E::SIZE;
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe {
            mmap(
                null_mut(),
                len,
                access,
                flags | MapFlags::POPULATE,
                socket,
                at,
            )
        }?;
        let pages = Self {
            start: start.cast(),
            len,
            offsets,
            slots,
            stride: E::SIZE,
        };
        // SAFETY: a forked child, which never uses the rings, would keep the queue bound.
        unsafe { madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(pages)
    }

    fn at<T>(&self, offset: u64) -> *mut T {
        self.start.wrapping_add(offset as usize).cast()
    }

    fn memory(&self) -> Memory {
        Memory {
            start: self.at(self.offsets.desc),
            slots: self.slots,
            stride: self.stride,
        }
    }

    fn indices(&self) -> Indices {
        Indices {
            producer: self.at(self.offsets.producer),
            consumer: self.at(self.offsets.consumer),
        }
    }

    /// Whether the kernel will look at the ring only after a system call.
    #[inline]
    fn needs_wakeup(&self) -> bool {
        self.offsets.flags.is_none_or(|offset| {
            // SAFETY: the kernel placed an aligned word there, and accesses it whole.
            let flags = unsafe { AtomicU32::from_ptr(self.at(offset)) }.load(Relaxed);
            flags & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
        })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and the queue drops its rings' ends first.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

/// The frames to receive into come first in `frames`, and those to transmit from follow.
#[derive(Debug)]
pub struct Queue {
    fill: IndexProducer<Fill>,
    receive: IndexConsumer<Receive>,
    transmit: IndexProducer<Transmit>,
    completion: IndexConsumer<Completion>,
    fill_pages: Pages,
    transmit_pages: Pages,
    _other_pages: [Pages; 2],
    socket: OwnedFd,
    frames: Mapping,
    sizes: Sizes,
    /// The addresses of the frames that are free to transmit from.
    free: Vec<u64>,
    /// Whether the kernel may not have taken all that is in the transmit ring.
    is_pending: bool,
    /// Whether frames have gone back since the driver was last woken.
    has_refilled: bool,
    pub is_zero_copy: bool,
}

pub fn socket() -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::XDP, SocketType::RAW, flags, None)
}

impl Queue {
    /// Sets up a socket that is not yet bound.
    pub fn new(sizes: Sizes) -> io::Result<Self> {
        let socket = socket()?;
        let count = (sizes.receive + sizes.transmit) as usize;
        let frames = Mapping::anonymous(count * sizes.frame)?;
        let (start, len) = (frames.view().as_ptr(), frames.view().len());
        // SAFETY: the range is ours. After a fork it must stay the memory that the kernel pinned.
        unsafe { madvise(start.cast(), len, Advice::LinuxDontFork) }?;
        let registration = XdpUmemReg {
            addr: start.expose_provenance() as u64,
            len: len as u64,
            chunk_size: sizes.frame as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        sockopt::set_xdp_umem_reg(&socket, registration)?;
        let (inward, outward) = (sizes.receive, sizes.transmit.max(1));
        sockopt::set_xdp_umem_fill_ring_size(&socket, inward)?;
        sockopt::set_xdp_rx_ring_size(&socket, inward)?;
        sockopt::set_xdp_tx_ring_size(&socket, outward)?;
        sockopt::set_xdp_umem_completion_ring_size(&socket, outward)?;
        let at = sockopt::xdp_mmap_offsets(&socket)?;
        let fill = Pages::map::<Buffer>(&socket, XDP_UMEM_PGOFF_FILL_RING, at.fr, inward)?;
        let receive = Pages::map::<Descriptor>(&socket, XDP_PGOFF_RX_RING, at.rx, inward)?;
        let transmit = Pages::map::<Descriptor>(&socket, XDP_PGOFF_TX_RING, at.tx, outward)?;
        let done = Pages::map::<Buffer>(&socket, XDP_UMEM_PGOFF_COMPLETION_RING, at.cr, outward)?;
        // SAFETY: each ring gets one end, which the queue drops before the pages. The kernel
        // checks that every entry lies in `frames`, which nothing reads through a reference.
        let ends = unsafe {
            (
                IndexProducer::new(fill.memory(), fill.indices()),
                IndexConsumer::new(receive.memory(), receive.indices()),
                IndexProducer::new(transmit.memory(), transmit.indices()),
                IndexConsumer::new(done.memory(), done.indices()),
            )
        };
        let mut addresses = (0..count).map(|frame| (frame * sizes.frame) as u64);
        let mut fill_end = ends.0.map_err(io::Error::other)?;
        for address in addresses.by_ref().take(inward as usize) {
            let _ = fill_end.push(Buffer::new().with_address(address));
        }
        fill_end.publish();
        Ok(Self {
            fill: fill_end,
            receive: ends.1.map_err(io::Error::other)?,
            transmit: ends.2.map_err(io::Error::other)?,
            completion: ends.3.map_err(io::Error::other)?,
            fill_pages: fill,
            transmit_pages: transmit,
            _other_pages: [receive, done],
            socket,
            frames,
            sizes,
            free: addresses.collect(),
            is_pending: false,
            has_refilled: true,
            is_zero_copy: false,
        })
    }

    /// With `may_skip_copy`, the kernel picks zero-copy if the driver has it.
    pub fn bind(&mut self, interface: u32, queue: u32, may_skip_copy: bool) -> Result<(), Errno> {
        let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
        flags.set(SocketAddrXdpFlags::XDP_COPY, !may_skip_copy);
        net::bind(&self.socket, &SocketAddrXdp::new(flags, interface, queue))?;
        let options = sockopt::xdp_options(&self.socket)?;
        self.is_zero_copy = options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY);
        Ok(())
    }

    /// Shows `take` a batch of the frames that have arrived, and says whether there were any.
    #[inline]
    pub fn receive(&mut self, mut take: impl FnMut(SourceBuf<'_>)) -> bool {
        let ready = self.receive.refresh().unwrap_or(0);
        if ready == 0 {
            // Some drivers ask for a wake-up whenever they are idle.
            if std::mem::take(&mut self.has_refilled) {
                self.wake();
            }
            return false;
        }
        if self.fill.free() < RECEIVE_BATCH as u32 {
            let _ = self.fill.refresh();
        }
        // Each frame goes straight back, so take no more than the kernel has made room for.
        for _ in 0..self.fill.free().min(RECEIVE_BATCH as u32) {
            let Some(packet) = self.receive.pop() else {
                break;
            };
            let _ = self.fill.push(Buffer::new().with_address(packet.address()));
            let (start, len) = (packet.address() as usize, packet.length() as usize);
            take(self.frames.view().as_source().skip(start).take(len));
        }
        self.receive.release();
        self.fill.publish();
        self.has_refilled = true;
        true
    }

    /// Has the driver take frames from the fill ring, if it has stopped doing so.
    #[inline]
    pub fn wake(&self) {
        if self.is_zero_copy && self.fill_pages.needs_wakeup() {
            let _ = net::recv(&self.socket, &mut [0u8; 0], RecvFlags::DONTWAIT);
        }
    }

    /// Takes a free frame, for which the transmit ring has room. It must be submitted next.
    #[inline]
    pub fn reserve(&mut self) -> Result<u64, Busy> {
        if self.free.is_empty() || self.transmit.free() == 0 {
            self.is_pending = true;
            self.flush();
        }
        self.free.pop_if(|_| self.transmit.free() > 0).ok_or(Busy)
    }

    #[inline]
    pub fn frame(&self, address: u64) -> DestBuf<'_> {
        self.frames
            .view()
            .skip(address as usize)
            .take(self.sizes.frame)
    }

    /// Queues the first `len` bytes of the reserved frame for [`Queue::flush`].
    #[inline]
    pub fn submit(&mut self, address: u64, len: usize) {
        let packet = Descriptor::new().with_address(address);
        let _ = self.transmit.push(packet.with_length(len as u32));
        self.is_pending = true;
    }

    #[inline]
    pub fn flush(&mut self) {
        if !self.is_pending {
            return;
        }
        self.transmit.publish();
        // In copy mode one call sends a few dozen packets, so go on while that makes room.
        loop {
            let before = self.transmit.free();
            if self.transmit_pages.needs_wakeup() {
                let _ = net::send(&self.socket, &[], SendFlags::DONTWAIT);
            }
            let free = self.transmit.refresh().unwrap_or(before);
            self.is_pending = free < self.sizes.transmit;
            if !self.is_pending || free == before || self.is_zero_copy {
                break;
            }
        }
        let _ = self.completion.refresh();
        while let Some(frame) = self.completion.pop() {
            self.free.push(frame.address());
        }
        self.completion.release();
    }

    pub fn is_pending(&self) -> bool {
        self.is_pending
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
