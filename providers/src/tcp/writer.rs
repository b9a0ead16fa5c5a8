//! Turning frames into bytes for the kernel.

use super::merging::Merging;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use tautline_hw::shared::SourceBuf;
use tautline_transport::Frame;
use tautline_transport::connection::Hello;
use tautline_transport::os::Socket;
use zerocopy::IntoBytes;

use super::spec::limits::{BATCH_SIZE, MAX_COPIED_BODY};
use super::spec::{Header, Marker};

/// Bytes that the kernel has yet to take: a batch, and at most the rest of one frame.
#[derive(Debug, Default)]
pub(super) struct Writer {
    bytes: Vec<u8>,
    sent: usize,
    /// Where the newest header is, until a write has offered it.
    last_header: Option<usize>,
    pub merging: Merging,
}

impl Writer {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline]
    pub fn is_batch_full(&self) -> bool {
        self.bytes.len() >= BATCH_SIZE
    }

    pub fn queue_hello(&mut self, hello: &Hello) {
        self.bytes.extend(in_band(hello));
    }

    /// Queues a frame. Returns its body instead if that is too long to be worth copying.
    #[inline]
    pub fn queue<'a>(&mut self, frame: Frame<'a>) -> SourceBuf<'a> {
        let header = Header::new()
            .with_marker(Marker::FRAME)
            .with_kind(frame.kind)
            .with_length(frame.payload_len() as u32)
            .with_word(frame.word);
        self.last_header = Some(self.bytes.len());
        self.bytes.extend_from_slice(header.as_bytes());
        self.bytes.extend_from_slice(frame.head);
        if frame.body.len() > MAX_COPIED_BODY {
            return frame.body;
        }
        frame.body.append_to(&mut self.bytes);
        SourceBuf::EMPTY
    }

    /// Offers the queue and then `body` to the kernel, and keeps what it does not take. That copy
    /// happens only when the receiver is the slower side, so it costs no bandwidth.
    #[inline]
    pub fn write(&mut self, socket: &Socket, body: SourceBuf<'_>) -> Result<(), Errno> {
        match self.last_header.take() {
            Some(at)
                if self
                    .merging
                    .before_write(socket, self.bytes.len() + body.len()) =>
            {
                self.bytes[at + Header::ASKS_FOR_ACK.offset] = 1;
            }
            Some(_) => {}
            None => self.merging.release(socket),
        }
        let queued = &self.bytes[self.sent..];
        let taken = if body.is_empty() {
            socket.send(queued)?
        } else {
            send_both(socket, queued.into(), body)?
        };
        self.merging.after_write();
        let from_body = taken.saturating_sub(queued.len());
        self.sent += taken - from_body;
        if self.sent == self.bytes.len() {
            self.bytes.clear();
            self.sent = 0;
        }
        body.skip(from_body).append_to(&mut self.bytes);
        Ok(())
    }
}

/// The body may be changing, so it cannot be lent as a slice.
fn send_both(socket: &Socket, first: SourceBuf<'_>, second: SourceBuf<'_>) -> Result<usize, Errno> {
    let mut pieces = [first, second].map(|piece| libc::iovec {
        iov_base: piece.as_ptr().cast_mut().cast(),
        iov_len: piece.len(),
    });
    // SAFETY: zeroes make an empty header, and the kernel only reads the two live payloads.
    let sent = unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (pieces.as_mut_ptr(), 2);
        libc::sendmsg(socket.as_fd().as_raw_fd(), &message, libc::MSG_NOSIGNAL)
    };
    match outcome(sent) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        result => result,
    }
}

/// Reads the result of a C call that returns a count.
pub(super) fn outcome(count: isize) -> Result<usize, Errno> {
    let last = || Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(count).map_err(|_| last())
}

/// Whether the peer's kernel has acknowledged every byte.
pub(super) fn is_acknowledged(socket: &Socket) -> bool {
    unacknowledged(socket) == Some(0)
}

/// The bytes that the peer's kernel has yet to acknowledge.
pub(super) fn unacknowledged(socket: &Socket) -> Option<usize> {
    let mut queued: libc::c_int = 0;
    // SAFETY: this request writes one integer.
    let failed = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut queued) };
    (failed == 0).then_some(queued as usize)
}

/// A hello as it travels among frames.
pub(super) fn in_band(hello: &Hello) -> Vec<u8> {
    [
        Header::new().with_marker(Marker::HELLO).as_bytes(),
        hello.as_bytes(),
    ]
    .concat()
}
