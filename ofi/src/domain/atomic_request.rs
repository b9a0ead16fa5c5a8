//! The message that asks a peer's plug-in for an atomic operation that the engine does not have.
//!
//! A request is a [`Header`], the operands and then the values to compare with. Its immediate data
//! is a serial number. The reply has that in its tag, the earlier values as its bytes if they were
//! asked for, and an error number or zero as its data.

#![forbid(unsafe_code)]

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::attributes::MAX_ATOMIC_BYTES;

pub const MAX_REQUEST: usize = size_of::<Header>() + 2 * MAX_ATOMIC_BYTES;

/// Tags of the engine's notices. Those below are the lengths of writes with CQ data.
pub const REQUEST: u64 = 1 << 63;
pub const fn reply_tag(serial: u64) -> u64 {
    REQUEST | 1 << 62 | serial
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub key: U64,
    pub offset: U64,
    pub count: U32,
    pub datatype: u8,
    pub operation: u8,
    pub fetches: u8,
}
