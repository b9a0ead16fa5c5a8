//! The attributes that follow the fixed part of a netlink message.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Messages and attributes start at multiples of this.
pub const ALIGNMENT: usize = libc::NLA_ALIGNTO as usize;

/// `rtattr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    len: u16,
    kind: u16,
}

/// Adds an attribute to a message. The value must be shorter than 64 KiB.
pub fn append(message: &mut Vec<u8>, kind: u16, value: &[u8]) {
    let len = (size_of::<Head>() + value.len()) as u16;
    message.extend(Head { len, kind }.as_bytes());
    message.extend(value);
    message.resize(message.len().next_multiple_of(ALIGNMENT), 0);
}

/// The value of the first attribute of this kind.
pub fn find(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let (head, _) = Head::read_from_prefix(attributes).ok()?;
        let len = usize::from(head.len);
        let value = attributes.get(size_of::<Head>()..len)?;
        if head.kind & libc::NLA_TYPE_MASK as u16 == kind {
            return Some(value);
        }
        attributes = attributes.get(len.next_multiple_of(ALIGNMENT)..)?;
    }
}
