//! What an importer and an exporter say on their socket.
//!
//! The exporter greets with its two tables. Each [`Question`] then gets one [`Answer`].

#![forbid(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};
use tautline_transport::os::Socket;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::abi::IpcHandle;

const FILE_SPACE: usize = rustix::cmsg_space!(ScmRights(2));

/// The tables come as its two files.
pub(super) const GREETING: u64 = 1;

/// Asks for the segment at `offset` in a grant's allocation.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Question {
    pub slot: u64,
    pub token: u64,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Answer {
    pub kind: u64,
    /// Where the whole allocation lies in the exporter.
    pub start: u64,
    pub len: u64,
    /// The length of this segment.
    pub segment: u64,
    pub handle: IpcHandle,
    /// Why it failed, padded with zeros.
    pub why: [u8; 256],
}

impl Answer {
    /// The grant has ended.
    pub const GONE: u64 = 0;
    pub const FAILED: u64 = 1;
    /// `handle` opens all of it.
    pub const HANDLE: u64 = 2;
    /// A file comes along, which is this segment.
    pub const DESCRIPTOR: u64 = 3;
    /// Only where it lies, for the exporter itself.
    pub const PLACE: u64 = 4;

    pub fn failed(why: &str) -> Self {
        let mut answer = Self::new_zeroed();
        answer.kind = Self::FAILED;
        answer
            .why
            .iter_mut()
            .zip(why.bytes())
            .for_each(|(to, from)| *to = from);
        answer
    }

    pub fn why(&self) -> String {
        String::from_utf8_lossy(&self.why)
            .trim_end_matches('\0')
            .into()
    }
}

/// The offset that asks for [`Answer::PLACE`].
pub(super) const ONLY_PLACE: u64 = u64::MAX;

pub(super) fn address(name: u64) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("tautline-gpu-{name:016x}").as_bytes())
}

pub(super) fn say(
    socket: &Socket,
    what: &(impl IntoBytes + Immutable),
    files: &[BorrowedFd<'_>],
) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); FILE_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let bytes = [IoSlice::new(what.as_bytes())];
    net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// Gives `AGAIN` if nothing has come, and `PIPE` at the end.
pub(super) fn hear<T: FromBytes + IntoBytes>(socket: &Socket) -> Result<(T, Vec<OwnedFd>), Errno> {
    let (mut what, mut space) = (T::new_zeroed(), [MaybeUninit::uninit(); FILE_SPACE]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut into = [IoSliceMut::new(what.as_mut_bytes())];
    let message = net::recvmsg(socket, &mut into, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let files = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files.collect()),
        _ => None,
    });
    match message.bytes {
        0 => Err(Errno::PIPE),
        _ if message.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE),
        len if len == size_of::<T>() => Ok((what, files.unwrap_or_default())),
        _ => Err(Errno::PROTO),
    }
}
