//! A client of rtnetlink, the kernel's tables of interfaces, addresses, routes and neighbours.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Messages and attributes start at multiples of this.
const ALIGNMENT: usize = libc::NLA_ALIGNTO as usize;

/// The kernel puts at most this much in one reply.
const MAX_REPLY: usize = 32 << 10;

/// `nlmsghdr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_sender: [u32; 2],
}

/// `rtattr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AttributeHeader {
    len: u16,
    kind: u16,
}

/// `ifinfomsg`, the fixed part of a message about an interface.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LinkMessage {
    pub family: [u8; 2],
    pub hardware_type: u16,
    pub index: u32,
    pub flags: u32,
    pub change: u32,
}

/// What follows the fixed part of a message.
#[derive(Clone, Copy, Debug)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The bytes of the first attribute of this kind.
    pub fn find(self, kind: u16) -> Option<&'a [u8]> {
        let mut rest = self.0;
        loop {
            let (header, _) = AttributeHeader::read_from_prefix(rest).ok()?;
            let len = usize::from(header.len);
            let value = rest.get(size_of::<AttributeHeader>()..len)?;
            if header.kind & libc::NLA_TYPE_MASK as u16 == kind {
                return Some(value);
            }
            rest = rest.get(len.next_multiple_of(ALIGNMENT)..)?;
        }
    }

    /// As [`Attributes::find`], for a value of a fixed size.
    pub fn value<T: FromBytes>(self, kind: u16) -> Option<T> {
        T::read_from_bytes(self.find(kind)?).ok()
    }
}

/// A socket for questions. A question has a kind, a fixed part and attributes of under 64 KiB, and
/// its answers have a fixed part of the same type.
#[derive(Debug)]
pub struct Netlink {
    socket: OwnedFd,
    reply: Box<[u8]>,
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Netlink {
    /// Opens it in this thread's network namespace.
    pub fn open() -> Result<Self> {
        // The kernel answers before `send` or the last `recv` returns, so nothing need block.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(Self {
            socket: net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?,
            reply: vec![0; MAX_REPLY].into(),
        })
    }

    /// Asks for one row of a table.
    pub fn get<Q: FromBytes + IntoBytes + Immutable>(
        &mut self,
        kind: u16,
        query: Q,
        with: &[(u16, &[u8])],
    ) -> Result<(Q, Attributes<'_>)> {
        self.send(kind, 0, query.as_bytes(), with)?;
        next_row(&mut self.receive()?)?.ok_or(Errno::NOENT)
    }

    /// Asks for a whole table, and gives `each` its rows.
    pub fn dump<Q: FromBytes + IntoBytes + Immutable>(
        &mut self,
        kind: u16,
        with: &[(u16, &[u8])],
        mut each: impl FnMut(Q, Attributes<'_>),
    ) -> Result<()> {
        self.send(kind, libc::NLM_F_DUMP, Q::new_zeroed().as_bytes(), with)?;
        loop {
            let mut messages = self.receive()?;
            while !messages.is_empty() {
                let Some((fixed, attributes)) = next_row(&mut messages)? else {
                    return Ok(());
                };
                each(fixed, attributes);
            }
        }
    }

    fn send(&self, kind: u16, flags: i32, fixed: &[u8], with: &[(u16, &[u8])]) -> Result<()> {
        let mut body = fixed.to_vec();
        for &(kind, value) in with {
            let len = (size_of::<AttributeHeader>() + value.len()) as u16;
            body.extend(AttributeHeader { len, kind }.as_bytes());
            body.extend(value);
            body.resize(body.len().next_multiple_of(ALIGNMENT), 0);
        }
        let header = Header {
            len: (size_of::<Header>() + body.len()) as u32,
            kind,
            flags: (libc::NLM_F_REQUEST | flags) as u16,
            ..Header::new_zeroed()
        };
        let request = [header.as_bytes(), &body].concat();
        retry_on_intr(|| net::send(&self.socket, &request, SendFlags::empty())).map(drop)
    }

    fn receive(&mut self) -> Result<&[u8]> {
        let (len, _) =
            retry_on_intr(|| net::recv(&self.socket, &mut self.reply[..], RecvFlags::empty()))?;
        Ok(&self.reply[..len])
    }
}

/// Takes the first of some messages. `None` if it ends the answer.
fn next_row<'a, Q: FromBytes>(messages: &mut &'a [u8]) -> Result<Option<(Q, Attributes<'a>)>> {
    let (header, _) = Header::read_from_prefix(messages).or(Err(Errno::PROTO))?;
    let len = header.len as usize;
    let body = messages.get(size_of::<Header>()..len).ok_or(Errno::PROTO)?;
    *messages = messages
        .get(len.next_multiple_of(ALIGNMENT)..)
        .unwrap_or_default();
    if let libc::NLMSG_DONE | libc::NLMSG_ERROR = header.kind.into() {
        return match i32::read_from_prefix(body) {
            Ok((code @ -4095..0, _)) => Err(Errno::from_raw_os_error(-code)),
            _ => Ok(None),
        };
    }
    let (fixed, attributes) = Q::read_from_prefix(body).or(Err(Errno::PROTO))?;
    Ok(Some((fixed, Attributes(attributes))))
}
