//! How a subscriber finds a topic by name on its host, and is given its memory files.
//!
//! The name is an abstract Unix socket's, so it ends with its publisher. The connection stays open,
//! and tells each side of the other's end.

#![forbid(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketType,
};
use rustix::process::geteuid;
use tautline_transport::os::Socket;
use zerocopy::{FromZeros, IntoBytes};

use super::terms::Terms;

/// For the ring, the bell and the cursor.
const FILE_SPACE: usize = rustix::cmsg_space!(ScmRights(3));

fn open(name: &str) -> Result<(Socket, SocketAddrUnix)> {
    let path = format!("tautline-topic-{:x}-{name}", geteuid().as_raw());
    let socket = Socket::new(AddressFamily::UNIX, SocketType::SEQPACKET)?.withheld();
    Ok((socket, SocketAddrUnix::new_abstract_name(path.as_bytes())?))
}

pub(super) fn listen(name: &str) -> Result<Socket> {
    let (socket, address) = open(name)?;
    net::bind(&socket, &address)?;
    // The kernel cuts the backlog down to its own limit.
    net::listen(&socket, i32::MAX).map(|()| socket)
}

pub(super) fn dial(name: &str) -> Result<Socket> {
    let (socket, address) = open(name)?;
    net::connect(&socket, &address)?;
    socket.process_of_same_user().map(|_| socket)
}

pub(super) fn say(socket: &Socket, terms: &Terms, files: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); FILE_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    let bytes = [IoSlice::new(terms.as_bytes())];
    net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL).map(drop)
}

pub(super) fn hear(socket: &Socket) -> Result<(Terms, Vec<OwnedFd>)> {
    let (mut terms, mut space) = (Terms::new_zeroed(), [MaybeUninit::uninit(); FILE_SPACE]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut into = [IoSliceMut::new(terms.as_mut_bytes())];
    let message = net::recvmsg(socket, &mut into, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let files = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files.collect()),
        _ => None,
    });
    match message.bytes {
        0 => Err(Errno::CONNRESET),
        _ if message.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE),
        _ => Ok((terms, files.unwrap_or_default())),
    }
}
