//! Turning the kernel's bytes into frames.

use super::merging::Acknowledging;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use tautline_hw::shared::DestBuf;
use tautline_transport::connection::Hello;
use tautline_transport::os::Socket;
use tautline_transport::{Frame, PeerId, Sink};
use zerocopy::FromBytes;

use super::spec::limits::{MAX_COPIED_BODY, MAX_FRAME, MAX_STREAM_FRAME};
use super::spec::{Header, Marker};
use super::writer::outcome;

/// Why reading cannot go on.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Socket(Errno),
    Garbage,
}

#[derive(Debug, Default)]
pub(super) struct Reader {
    /// The start of a frame whose end has yet to come.
    partial: Vec<u8>,
    /// Bytes of the current stream frame that have yet to come.
    stream_left: usize,
    /// Whether the latest frame is a stream frame.
    is_streaming: bool,
    pub acknowledging: Acknowledging,
    /// The answer to our request, until it is taken.
    pub answer: Option<Box<Hello>>,
}

impl Reader {
    /// Reads once, and says whether anything came.
    #[inline]
    pub fn read(
        &mut self,
        socket: &Socket,
        from: PeerId,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> Result<bool, Fault> {
        if self.stream_left > MAX_COPIED_BODY
            && let Some(dest_buf) = sink.dest_buf(from).map(|all| all.take(self.stream_left))
            && dest_buf.len() > MAX_COPIED_BODY
        {
            // Taking no more than the next header keeps the next frame's bytes direct as well.
            let after = if dest_buf.len() == self.stream_left {
                Header::SIZE
            } else {
                0
            };
            let room = dest_buf.len();
            let len = receive_both(socket, dest_buf, (&mut scratch[..after]).into());
            let len = Socket::received(len).map_err(Fault::Socket)?;
            if len > 0 {
                self.acknowledging.note_bytes();
            }
            self.stream_left -= len.min(room);
            sink.wrote(from, len.min(room));
            self.parse(&scratch[..len.saturating_sub(room)], from, sink)?;
            return Ok(len > 0);
        }
        let kept = self.partial.len();
        let len = socket
            .receive(&mut scratch[kept..])
            .map_err(Fault::Socket)?;
        if len > 0 {
            self.acknowledging.note_bytes();
            scratch[..kept].copy_from_slice(&self.partial);
            self.parse(&scratch[..kept + len], from, sink)?;
        }
        Ok(len > 0)
    }

    #[inline]
    fn parse(&mut self, mut bytes: &[u8], from: PeerId, sink: &mut impl Sink) -> Result<(), Fault> {
        while !bytes.is_empty() {
            if self.stream_left > 0 {
                let (piece, rest) = bytes.split_at(self.stream_left.min(bytes.len()));
                sink.frame(from, Frame::STREAM, 0, piece.into());
                self.stream_left -= piece.len();
                bytes = rest;
                continue;
            }
            let Ok((header, mut rest)) = Header::read_from_prefix(bytes) else {
                break;
            };
            let len = header.length() as usize;
            self.acknowledging.note_header(header.asks_for_ack() != 0);
            self.is_streaming = header.marker() == Marker::FRAME && header.kind() == Frame::STREAM;
            match header.marker() {
                Marker::FRAME if header.kind() == Frame::STREAM && len <= MAX_STREAM_FRAME => {
                    self.stream_left = len;
                }
                Marker::FRAME if len <= MAX_FRAME => {
                    let Some(payload) = rest.split_off(..len) else {
                        break;
                    };
                    sink.frame(from, header.kind(), header.word(), payload.into());
                }
                Marker::HELLO => {
                    let Ok((hello, after)) = Hello::read_from_prefix(rest) else {
                        break;
                    };
                    (self.answer, rest) = (Some(Box::new(hello)), after);
                }
                _ => return Err(Fault::Garbage),
            }
            bytes = rest;
        }
        self.partial.clear();
        self.partial.extend_from_slice(bytes);
        Ok(())
    }

    /// Whether the bytes so far end with a whole stream frame.
    #[inline]
    pub fn is_after_stream(&self) -> bool {
        self.is_streaming && self.stream_left == 0
    }

    /// Whether the bytes so far end with a whole frame.
    pub fn is_between_frames(&self) -> bool {
        self.partial.is_empty() && self.stream_left == 0
    }
}

/// Others may be reading the first destination, so it cannot be lent as a slice.
fn receive_both(socket: &Socket, first: DestBuf<'_>, second: DestBuf<'_>) -> Result<usize, Errno> {
    let pieces = [first, second].map(|piece| libc::iovec {
        iov_base: piece.as_ptr().cast(),
        iov_len: piece.len(),
    });
    // SAFETY: the kernel writes only to the two live destinations.
    outcome(unsafe { libc::readv(socket.as_fd().as_raw_fd(), pieces.as_ptr(), 2) })
}
