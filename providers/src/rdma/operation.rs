//! The local side of a one-sided operation.

use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::{OneSided, RemoteKey, Started};

use super::{IbvMr, MrTable, Sge};

/// The remote address and key of an operation.
///
/// # Errors
///
/// The outcome that ends it at once.
pub fn target_of(
    remote: RemoteKey,
    offset: u64,
    operation: OneSided<'_>,
) -> Result<(u64, u32), Started> {
    // A NIC checks no key for an empty operation.
    if operation.needs().0 == 0 {
        return Err(Started::Unsupported);
    }
    Ok((
        remote.address.checked_add(offset).ok_or(Started::Refused)?,
        remote.index,
    ))
}

/// An operation in flight.
#[derive(Debug)]
pub struct Operation {
    token: u64,
    local: Local,
}

#[derive(Debug)]
enum Local {
    /// In the caller's memory, with its registration.
    InPlace { _region: std::sync::Arc<IbvMr> },
    /// In a staging buffer, from which a get's bytes are copied here.
    Staged(DestBuf<'static>),
    /// An atomic's result, in a staging buffer.
    Fetched,
}

// SAFETY: `one_sided`'s caller lends the memory to the transport, whichever thread has that.
unsafe impl Send for Local {}

impl Operation {
    /// An operation that goes through a registered `buffer`, which is cheaper for a short one.
    ///
    /// # Safety
    ///
    /// A get's memory must stay valid until [`finish`](Self::finish).
    pub unsafe fn staged(token: u64, operation: OneSided<'_>, buffer: DestBuf<'_>) -> Self {
        let local = match operation {
            OneSided::Get(into) => {
                // SAFETY: the caller keeps it valid.
                Local::Staged(unsafe { DestBuf::from_raw(into.as_ptr(), into.len()) })
            }
            OneSided::Put(from) => {
                buffer.copy_from(from);
                Local::Staged(DestBuf::EMPTY)
            }
            OneSided::Atomic(..) => Local::Fetched,
        };
        Self { token, local }
    }

    /// A get or a put on the caller's own memory. `None` if that cannot be pinned.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until the operation is finished or abandoned.
    pub unsafe fn in_place(
        token: u64,
        operation: OneSided<'_>,
        mr_table: &mut MrTable,
    ) -> Option<(Sge, Self)> {
        let (bytes, is_written) = match operation {
            OneSided::Get(into) => (into.as_source(), true),
            OneSided::Put(from) => (from, false),
            OneSided::Atomic(..) => return None,
        };
        // SAFETY: the caller keeps it valid.
        let (piece, _region) = unsafe { mr_table.pin(bytes, is_written) }?;
        Some((
            piece,
            Self {
                token,
                local: Local::InPlace { _region },
            },
        ))
    }

    /// Whether it has a staging buffer.
    pub fn is_staged(&self) -> bool {
        !matches!(self.local, Local::InPlace { .. })
    }

    /// Whether it is an atomic.
    pub fn is_atomic(&self) -> bool {
        matches!(self.local, Local::Fetched)
    }

    /// Ends an operation that succeeded, given its staging buffer. Returns the token and outcome.
    pub fn finish(self, buffer: SourceBuf<'_>) -> (u64, Started) {
        let mut fetched = [0; 8];
        match self.local {
            Local::InPlace { .. } => 0,
            Local::Staged(into) => into.copy_from(buffer),
            Local::Fetched => DestBuf::from(&mut fetched[..]).copy_from(buffer),
        };
        (self.token, Started::Done(u64::from_ne_bytes(fetched)))
    }

    /// Ends an operation that the device has given up, and returns its token.
    pub fn abandon(self) -> u64 {
        self.token
    }
}
