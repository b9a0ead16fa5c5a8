//! libfabric's atomic operations as the engine's: on one value of 32 or 64 bits.

use std::ffi::c_int;

use tautline::{Atomic, Error, Message};
use tautline_abi::libfabric::*;

use super::Place;
use super::call::{Call, OpClass};
use super::operations::Session;
use super::pending::{CqInfo, Kind};
use crate::status::Status;

/// libfabric's three sets of atomic calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Write,
    Fetch,
    Compare,
}

/// Each pointer that the family and the operation use names one value of the type.
pub struct Operands {
    pub family: Family,
    pub datatype: c_int,
    pub operation: c_int,
    pub value: Bytes,
    pub expected: Bytes,
    pub result: Void,
}

/// The engine's operation, with `Operand`s in place of numbers, and the size of the type.
fn translate(
    family: Family,
    datatype: c_int,
    operation: c_int,
) -> Status<(Atomic<Operand>, usize)> {
    let size = match datatype {
        FI_INT32 | FI_UINT32 | FI_FLOAT => 4,
        FI_INT64 | FI_UINT64 | FI_DOUBLE => 8,
        _ => return Err(FI_EOPNOTSUPP),
    };
    let is_integer = !matches!(datatype, FI_FLOAT | FI_DOUBLE);
    let is_unsigned = matches!(datatype, FI_UINT32 | FI_UINT64);
    let (new, expected) = (Operand::Value, Operand::Expected);
    let atomic = match (family, operation) {
        (Family::Compare, FI_CSWAP) if is_integer => Atomic::CompareSwap { expected, new },
        (Family::Compare, _) => return Err(FI_EOPNOTSUPP),
        (Family::Fetch, FI_ATOMIC_READ) => Atomic::Load,
        (_, FI_ATOMIC_WRITE) => Atomic::Swap(new),
        (_, FI_SUM) if is_integer => Atomic::Add(new),
        (_, FI_BAND) if is_integer => Atomic::And(new),
        (_, FI_BOR) if is_integer => Atomic::Or(new),
        (_, FI_BXOR) if is_integer => Atomic::Xor(new),
        (_, FI_MIN) if is_unsigned => Atomic::Min(new),
        (_, FI_MAX) if is_unsigned => Atomic::Max(new),
        _ => return Err(FI_EOPNOTSUPP),
    };
    Ok((atomic, size))
}

#[derive(Clone, Copy)]
enum Operand {
    Value,
    Expected,
}

/// The size of the type, if the operation is supported on it.
pub fn atomic_size(family: Family, datatype: c_int, operation: c_int) -> Status<usize> {
    translate(family, datatype, operation).map(|(_, size)| size)
}

impl Session<'_> {
    /// # Safety
    ///
    /// The operands must be readable now, and the result writable until the completion.
    pub unsafe fn atomic(&mut self, mut call: Call, place: Place, operands: Operands) -> Status {
        let (atomic, size) = translate(operands.family, operands.datatype, operands.operation)?;
        let (way, kind) = match operands.family {
            Family::Write => (OpClass::Write, Kind::Plain),
            _ => (OpClass::Read, Kind::Fetch),
        };
        let mut report = self.prepare(&mut call, way, FI_ATOMIC)?;
        crate::status::ensure(!call.has(FI_REMOTE_CQ_DATA), FI_EBADFLAGS)?;
        report.buffer = operands.result;
        let target = self.target(&call, place)?;
        let is_injected = call.has(FI_INJECT) && kind == Kind::Plain;
        if is_injected {
            self.ensure_room_for_copy()?;
        }
        let atomic = atomic.map(|operand| match operand {
            Operand::Value => operands.value,
            Operand::Expected => operands.expected,
        });
        // SAFETY: the caller's promise.
        let ticket = unsafe {
            match size {
                4 => (self.engine)
                    .post_atomic(target, atomic.map(|at| at.cast::<u32>().read_unaligned())),
                _ => (self.engine)
                    .post_atomic(target, atomic.map(|at| at.cast::<u64>().read_unaligned())),
            }
        };
        self.track(ticket, report, kind, is_injected);
        Ok(())
    }

    pub(super) fn fetched(&mut self, report: CqInfo, result: Result<&Message, &Error>, value: u64) {
        let into = report.buffer;
        // SAFETY: the caller of `atomic` keeps room for one value there, whose size this is.
        unsafe {
            match result {
                Ok(done) if done.len == 4 => into.cast::<u32>().write_unaligned(value as u32),
                Ok(_) => into.cast::<u64>().write_unaligned(value),
                Err(_) => {}
            }
        }
        self.finish(report, result);
    }
}
