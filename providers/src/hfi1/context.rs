//! The kernel's side of a context: the device file, its ioctls and its mappings.
//!
//! Every call goes through the C library, so that a preloaded library can stand in for the kernel.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::null_mut;

use libc::{PROT_READ, PROT_WRITE};
use rustix::param::page_size;
use tautline_hw::Registers;
use tautline_transport::OpenError;
use zerocopy::IntoBytes;

use super::packet::BLOCK;
use super::port::Port;
use super::spec::{
    Assignment, BaseInfo, Chip, ContextInfo, Event, EventWord, Interface, Ioctl, Partition, Status,
    StatusDevice,
};

/// A part of the NIC, or of the memory that it writes, mapped into this process.
pub struct Area {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Area {}

impl Area {
    /// Maps `len` bytes. The kernel accepts only the region's own length, in whole pages.
    fn map(file: &File, token: u64, len: usize, protection: i32) -> Result<Self, OpenError> {
        let len = len.next_multiple_of(page_size());
        let offset = (token & !(page_size() as u64 - 1)) as libc::off_t;
        let (flags, fd) = (libc::MAP_SHARED, file.as_raw_fd());
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe { libc::mmap(null_mut(), len, protection, flags, fd, offset) };
        if start == libc::MAP_FAILED {
            let error = io::Error::last_os_error();
            return Err(OpenError::os("mapping the Omni-Path context", error));
        }
        let start = start.cast();
        Ok(Self { start, len })
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// The block in a page that contexts share, where the low bits of `token` point.
    ///
    /// # Safety
    ///
    /// As [`Registers::new`], and the handle must not be used after the region is dropped.
    pub unsafe fn registers<B>(&self, token: u64) -> Result<Registers<B>, OpenError> {
        let offset = token as usize % self.len;
        // SAFETY: the range is the rest of the mapping, and the caller vouches for its use.
        unsafe { Registers::new(self.start.add(offset), self.len - offset) }.map_err(unusable)
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and those who took its address promised to be done.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

/// A send context and a receive context, which this process has to itself.
pub struct Context {
    pub credits: Area,
    pub blocks: Area,
    /// The same blocks again. Writing one here marks it as the start of a packet.
    pub first_blocks: Area,
    pub headers: Area,
    pub eager: Area,
    pub registers: Area,
    events: Registers<Event>,
    status: Registers<Status>,
    _pages: [Area; 2],
    info: ContextInfo,
    base: BaseInfo,
    file: File,
}

impl Context {
    pub fn open(port: &Port) -> Result<Self, OpenError> {
        let name = port.name();
        let file = assign(name)?;
        let (mut info, mut base) = (ContextInfo::new(), BaseInfo::new());
        // SAFETY: each request only fills in the structure that it is given.
        unsafe {
            ioctl(&file, Ioctl::CONTEXT_INFO, info.as_mut_bytes())
                .and_then(|()| ioctl(&file, Ioctl::BASE_INFO, base.as_mut_bytes()))
                .map_err(|error| OpenError::os("asking about the Omni-Path context", error))?;
        }
        if base.chip() != Chip::OPA100 {
            return Err(OpenError(format!(
                "{name} is a chip of generation {}, and hfi1-direct knows only Omni-Path 100, \
                 generation {}; use the opx provider",
                base.chip().0,
                Chip::OPA100.0
            )));
        }
        if info.tail_in_memory() || usize::from(info.header_size()) < BLOCK {
            return Err(OpenError(format!(
                "{name} is set up with DMA_RTAIL in the hfi1 module's cap_mask, or with \
                 hdrq_entsize=2; restore the module's defaults, or use the psm2 provider"
            )));
        }

        let map = |token, len, protection| Area::map(&file, token, len, protection);
        let send_len = usize::from(info.credits()) * BLOCK;
        let headers_len = usize::from(info.headers()) * usize::from(info.header_size());
        let eager_len = usize::from(info.eager_buffers()) * info.eager_size() as usize;
        let events = map(base.events(), page_size(), PROT_READ)?;
        let status = map(base.status(), page_size(), PROT_READ)?;
        Ok(Self {
            credits: map(base.credits(), page_size(), PROT_READ)?,
            blocks: map(base.blocks(), send_len, PROT_WRITE)?,
            first_blocks: map(base.first_blocks(), send_len, PROT_WRITE)?,
            headers: map(base.headers(), headers_len, PROT_READ)?,
            eager: map(base.eager(), eager_len, PROT_READ)?,
            registers: map(base.registers(), page_size(), PROT_READ | PROT_WRITE)?,
            // SAFETY: the block is only read, and its page is kept beside it.
            events: unsafe { events.registers(base.events()) }?,
            // SAFETY: as above.
            status: unsafe { status.registers(0) }?,
            _pages: [events, status],
            info,
            base,
            file,
        })
    }

    pub fn info(&self) -> ContextInfo {
        self.info
    }

    pub fn base(&self) -> BaseInfo {
        self.base
    }

    /// Enters a partition. Until then, the NIC refuses every packet.
    pub fn join(&self, Partition(mut key): Partition) -> Result<(), OpenError> {
        // SAFETY: the request only reads the key.
        unsafe { ioctl(&self.file, Ioctl::SET_PARTITION_KEY, key.as_mut_bytes()) }.map_err(
            |error| {
                let needs = "which needs PKEY_CHECK in the hfi1 module's cap_mask";
                OpenError::os(&format!("joining partition {key:#x}, {needs}"), error)
            },
        )
    }

    pub fn has_failed(&self) -> bool {
        self.status.read::<StatusDevice>().failed()
    }

    pub fn events(&self) -> EventWord {
        self.events.read()
    }

    pub fn acknowledge(&self, mut events: EventWord) -> Result<(), OpenError> {
        // SAFETY: the request only reads the word.
        unsafe { ioctl(&self.file, Ioctl::ACKNOWLEDGE_EVENTS, events.as_mut_bytes()) }
            .map_err(|error| OpenError::os("acknowledging an Omni-Path event", error))
    }

    /// Restarts a context that has halted. `false` asks for another try: the chip is not ready.
    pub fn reset(&self) -> Result<bool, OpenError> {
        // SAFETY: the request takes no argument.
        match unsafe { ioctl(&self.file, Ioctl::RESET_CONTEXT, &mut []) } {
            Ok(()) => Ok(true),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOLCK | libc::ETIME)) => {
                Ok(false)
            }
            Err(error) => Err(OpenError::os(
                "restarting the halted Omni-Path context (see the kernel's log)",
                error,
            )),
        }
    }

    /// Whether packets are waiting. If none is, the kernel enables the interrupt for the next.
    pub fn arm(&self) -> bool {
        let mut watched = libc::pollfd {
            fd: self.file.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: the pointer is to one valid structure.
        unsafe { libc::poll(&raw mut watched, 1, 0) != 0 }
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Describes memory from the kernel that does not suit the spec.
pub fn unusable(cause: impl std::fmt::Display) -> OpenError {
    OpenError(format!(
        "the Omni-Path context is unusable: {cause}; restore the hfi1 module's defaults"
    ))
}

/// Opens the device file and has a context assigned to it.
fn assign(name: &str) -> Result<File, OpenError> {
    let path = format!("/dev/{name}");
    let opened = File::options().read(true).write(true).open(&path);
    let file = opened.map_err(|error| {
        let needs = "which this user, and any container, must be given";
        OpenError::os(&format!("opening {path}, {needs}"), error)
    })?;
    let mut request = Assignment::new()
        .with_major(Interface::MAJOR)
        .with_minor(Interface::MINOR);
    // SAFETY: the request only reads the structure.
    let Err(error) = (unsafe { ioctl(&file, Ioctl::ASSIGN_CONTEXT, request.as_mut_bytes()) })
    else {
        return Ok(file);
    };
    Err(match error.raw_os_error() {
        Some(libc::EBUSY) => OpenError(format!(
            "{name} has no free context, and each endpoint takes one; open fewer endpoints on this \
             host, or raise the hfi1 module's num_user_contexts"
        )),
        Some(libc::ENODEV) => OpenError(format!(
            "the driver of {name} does not speak version {} of the hfi1 interface; use the psm2 \
             or opx provider",
            Interface::MAJOR.0
        )),
        _ => OpenError::os(&format!("asking {name} for a context"), error),
    })
}

/// # Safety
///
/// `argument` must be all the memory that the request touches.
unsafe fn ioctl(file: &File, request: Ioctl, argument: &mut [u8]) -> io::Result<()> {
    // SAFETY: the caller vouches for the request.
    match unsafe { libc::ioctl(file.as_raw_fd(), request.0 as _, argument.as_mut_ptr()) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
