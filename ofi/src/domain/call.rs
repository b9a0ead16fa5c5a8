//! What a data transfer call asks for.

#![forbid(unsafe_code)]

use std::ptr::null_mut;

use tautline_abi::libfabric::*;

/// The kinds of operation that can each have their own counter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OpClass {
    Send,
    Receive,
    Read,
    Write,
}

impl OpClass {
    pub const ALL: [OpClass; 4] = [
        OpClass::Send,
        OpClass::Receive,
        OpClass::Read,
        OpClass::Write,
    ];

    #[inline(always)]
    pub fn flag(self) -> u64 {
        match self {
            OpClass::Send => FI_SEND,
            OpClass::Receive => FI_RECV,
            OpClass::Read => FI_READ,
            OpClass::Write => FI_WRITE,
        }
    }
}

/// What every data transfer call says, beside its buffers.
#[derive(Clone, Copy)]
pub struct Call {
    pub address: fi_addr_t,
    pub context: Void,
    /// The call's own flags.
    pub flags: u64,
    /// Whether the endpoint's default flags apply too.
    pub takes_defaults: bool,
    /// An inject call has no completion entry.
    pub is_silent: bool,
    /// Remote CQ data, if the flags say so.
    pub data: u64,
}

impl Call {
    /// A call that has no flags of its own.
    #[inline(always)]
    pub fn plain(address: fi_addr_t, context: Void) -> Self {
        Self {
            takes_defaults: true,
            ..Self::flagged(address, context, 0, 0)
        }
    }

    /// One of the `fi_*msg` calls.
    #[inline(always)]
    pub fn flagged(address: fi_addr_t, context: Void, flags: u64, data: u64) -> Self {
        Self {
            address,
            context,
            flags,
            takes_defaults: false,
            is_silent: false,
            data,
        }
    }

    #[inline(always)]
    pub fn inject(address: fi_addr_t) -> Self {
        Self {
            is_silent: true,
            ..Self::flagged(address, null_mut(), FI_INJECT, 0)
        }
    }

    #[inline(always)]
    pub fn with_data(self, data: u64) -> Self {
        Self {
            flags: self.flags | FI_REMOTE_CQ_DATA,
            data,
            ..self
        }
    }

    #[inline(always)]
    pub(super) fn has(&self, flags: u64) -> bool {
        self.flags & flags != 0
    }
}
