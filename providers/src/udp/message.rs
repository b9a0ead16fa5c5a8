//! The socket calls that take control messages which `rustix` does not know.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrStorage;
use zerocopy::{FromBytes, IntoBytes};

/// Room for an extended error, which is the longest control message here.
type Control = [u64; 10];

/// A train of packets of `segment` bytes each. The last may be shorter.
pub struct Outgoing<'a> {
    pub to: SocketAddr,
    pub bytes: &'a [u8],
    pub segment: usize,
}

/// What the kernel said of a message that it handed over.
pub struct Incoming {
    pub len: usize,
    name: MaybeUninit<SocketAddrStorage>,
    name_len: u32,
    control: Control,
    control_len: usize,
}

impl Incoming {
    pub const NONE: Self = Self {
        len: 0,
        name: MaybeUninit::zeroed(),
        name_len: 0,
        control: [0; 10],
        control_len: 0,
    };

    /// The sender, or for an error, where the packet was going.
    pub fn peer(&self) -> Option<SocketAddr> {
        let fits = size_of::<libc::sa_family_t>()..=size_of::<SocketAddrStorage>();
        fits.contains(&(self.name_len as usize)).then_some(())?;
        // SAFETY: the storage began as zeroes, and the length lies within it.
        let name = unsafe { SocketAddrAny::new(self.name, self.name_len) };
        name.try_into().ok()
    }

    /// The number that starts the control message of this level and type.
    pub fn number(&self, wanted: (c_int, c_int)) -> Option<c_int> {
        let mut rest = self.control.as_bytes().get(..self.control_len)?;
        loop {
            let (len, after) = usize::read_from_prefix(rest).ok()?;
            let ([level, kind, number], _) = <[c_int; 3]>::read_from_prefix(after).ok()?;
            if (level, kind) == wanted {
                return Some(number);
            }
            rest = rest.get(len.max(1).next_multiple_of(size_of::<usize>())..)?;
        }
    }
}

fn outcome(count: c_int) -> Result<usize> {
    usize::try_from(count)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

fn blank<const N: usize>() -> ([libc::mmsghdr; N], [libc::iovec; N]) {
    // SAFETY: both are integers and pointers, for which zero is a value.
    unsafe { std::mem::zeroed() }
}

pub fn set_option(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: c_int) -> Result<()> {
    let (start, len) = ((&raw const value).cast(), size_of::<c_int>() as _);
    // SAFETY: the kernel reads one integer from there.
    outcome(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, start, len) }).map(drop)
}

/// Sends up to `N` trains, and says how many the kernel took.
pub fn send<'a, const N: usize>(
    socket: BorrowedFd<'_>,
    trains: impl Iterator<Item = Outgoing<'a>>,
) -> Result<usize> {
    let (mut headers, mut vectors) = blank::<N>();
    let mut names = [const { None::<SocketAddrAny> }; N];
    let mut controls = [[0usize; 4]; N];
    let rooms = vectors.iter_mut().zip(&mut names).zip(&mut controls);
    let mut count = 0;
    for (((vector, name), control), train) in rooms.zip(trains) {
        vector.iov_base = train.bytes.as_ptr().cast_mut().cast();
        vector.iov_len = train.bytes.len();
        let name = name.insert(train.to.into());
        let header = &mut headers[count].msg_hdr;
        (header.msg_namelen, header.msg_name) = (name.addr_len(), name.as_mut_ptr().cast());
        (header.msg_iov, header.msg_iovlen) = (vector, 1);
        if train.bytes.len() > train.segment {
            header.msg_control = control.as_mut_ptr().cast();
            // SAFETY: `control` is aligned for a control message, and holds one with a `u16`.
            unsafe {
                header.msg_controllen = libc::CMSG_SPACE(2) as _;
                let message = libc::CMSG_FIRSTHDR(header);
                (*message).cmsg_len = libc::CMSG_LEN(2) as _;
                (*message).cmsg_level = libc::SOL_UDP;
                (*message).cmsg_type = libc::UDP_SEGMENT;
                *libc::CMSG_DATA(message).cast::<u16>() = train.segment as u16;
            }
        }
        count += 1;
    }
    // SAFETY: the first `count` headers point into the arrays above and the trains' bytes.
    outcome(unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), count as _, 0) })
}

/// Receives up to `N` messages, each into an equal share of `buffer`, and says how many came.
pub fn receive<const N: usize>(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
    notes: &mut [Incoming; N],
    flags: c_int,
) -> Result<usize> {
    let (mut headers, mut vectors) = blank::<N>();
    let rooms = buffer.chunks_exact_mut(buffer.len() / N).zip(&mut *notes);
    for ((header, vector), (room, note)) in headers.iter_mut().zip(&mut vectors).zip(rooms) {
        (vector.iov_len, vector.iov_base) = (room.len(), room.as_mut_ptr().cast());
        let header = &mut header.msg_hdr;
        header.msg_name = note.name.as_mut_ptr().cast();
        header.msg_namelen = size_of::<SocketAddrStorage>() as _;
        (header.msg_iov, header.msg_iovlen) = (vector, 1);
        header.msg_control = note.control.as_mut_ptr().cast();
        header.msg_controllen = size_of::<Control>() as _;
    }
    let (socket, forever) = (socket.as_raw_fd(), std::ptr::null_mut());
    // SAFETY: each header points to memory that is borrowed for this call, with its lengths.
    let count =
        unsafe { libc::recvmmsg(socket, headers.as_mut_ptr(), N as _, flags as _, forever) };
    let count = outcome(count)?;
    for (note, header) in notes.iter_mut().zip(&headers[..count]) {
        note.len = header.msg_len as usize;
        note.name_len = header.msg_hdr.msg_namelen;
        note.control_len = header.msg_hdr.msg_controllen as _;
    }
    Ok(count)
}
