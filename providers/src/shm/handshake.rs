//! The exchange of hellos and memory files over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketType,
};
use rustix::process::{Pid, geteuid};
use tautline_transport::connection::Hello;
use tautline_transport::os::Socket;
use zerocopy::{FromZeros, IntoBytes};

const FILE_SPACE: usize = rustix::cmsg_space!(ScmRights(2));

/// A peer's hello, with what came along.
#[derive(Debug)]
pub(super) struct Introduction {
    pub hello: Hello,
    /// The peer's segment and its library memory. A denial has neither.
    pub files: Option<[OwnedFd; 2]>,
    /// `None` if the peer is hidden in another PID namespace.
    pub pid: Option<Pid>,
}

/// A socket whose request has been heard.
#[derive(Debug)]
pub(super) struct Arrival {
    pub socket: Socket,
    pub address: tautline_transport::Address,
    pub introduction: Introduction,
}

pub(super) enum Heard {
    Nothing,
    Hello(Introduction),
    /// It can overtake the hello of a call that crossed ours.
    WakeUp,
    /// There are no descriptors free for the files. The hello stays in the socket.
    Short(Errno),
    Closed,
    Garbage,
}

/// Tells users apart in addresses, so that two of them pick another provider. The socket's
/// credentials are the real check.
pub(super) fn user_mark() -> [u8; 2] {
    let user = geteuid().as_raw();
    ((user ^ (user >> 16)) as u16).to_le_bytes()
}

fn name(id: u64) -> String {
    format!("tautline-{id:016x}")
}

/// An endpoint's socket in a folder, if it is given one, or else in the network namespace.
fn place(id: u64, folder: Option<&Path>) -> Result<SocketAddrUnix, Errno> {
    match folder {
        Some(folder) => SocketAddrUnix::new(file(folder, id)),
        None => SocketAddrUnix::new_abstract_name(name(id).as_bytes()),
    }
}

pub(super) fn file(folder: &Path, id: u64) -> PathBuf {
    folder.join(name(id))
}

pub(super) fn bind(id: u64, folder: Option<&Path>) -> io::Result<Socket> {
    let socket = Socket::new(AddressFamily::UNIX, SocketType::SEQPACKET)?.withheld();
    net::bind(&socket, &place(id, folder)?)?;
    Ok(socket)
}

/// Gives `ACCESS` if the listener belongs to another user.
pub(super) fn dial(id: u64, folder: Option<&Path>) -> Result<Socket, Errno> {
    let socket = Socket::new(AddressFamily::UNIX, SocketType::SEQPACKET)?.withheld();
    net::connect(&socket, &place(id, folder)?)?;
    socket.process_of_same_user()?;
    Ok(socket)
}

pub(super) fn say(socket: &Socket, hello: &Hello, files: [BorrowedFd<'_>; 2]) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); FILE_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let bytes = [IoSlice::new(hello.as_bytes())];
    net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL).map(drop)
}

pub(super) fn refuse(socket: &Socket, denial: Option<Hello>) {
    if let Some(denial) = denial {
        let _ = socket.send(denial.as_bytes());
    }
}

pub(super) fn hear(socket: &Socket) -> Heard {
    let Ok(pid) = socket.process_of_same_user() else {
        return Heard::Garbage;
    };
    let mut hello = Hello::new_zeroed();
    let mut space = [MaybeUninit::uninit(); FILE_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    // Peeking leaves the files in the socket if they cannot be given descriptors.
    let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    let mut peek = || {
        let mut into = [IoSliceMut::new(hello.as_mut_bytes())];
        net::recvmsg(socket, &mut into, &mut control, flags)
    };
    // A peer that closed with our wake-ups unread shows a reset first, and its hello after that.
    let peeked = peek().or_else(|errno| {
        if errno == Errno::CONNRESET {
            peek()
        } else {
            Err(errno)
        }
    });
    let message = match peeked {
        Err(Errno::AGAIN | Errno::INTR) => return Heard::Nothing,
        Ok(message) if message.bytes > 0 => message,
        _ => return Heard::Closed,
    };
    let files = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => Some([files.next()?, files.next()?]),
        _ => None,
    });
    if message.bytes == 1 && socket.receive(&mut [0]).is_ok() {
        return Heard::WakeUp;
    } else if message.bytes != Hello::SIZE {
        return Heard::Garbage;
    } else if files.is_none() && message.flags.contains(ReturnFlags::CTRUNC) {
        return Heard::Short(Errno::MFILE);
    }
    let _ = socket.receive(&mut [0]);
    Heard::Hello(Introduction { hello, files, pid })
}
