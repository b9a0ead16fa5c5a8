//! What each of libfabric's atomic operations makes of a value.

#![forbid(unsafe_code)]

use std::cmp::Ordering;
use std::ffi::c_int;

use tautline_abi::libfabric::*;

/// An operation on a type. Values are their bits, with zeros above.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    datatype: c_int,
    operation: c_int,
}

impl Arithmetic {
    /// `None` if the two are unknown, or make no sense together.
    pub fn new(datatype: c_int, operation: c_int) -> Option<Self> {
        let is_bitwise = matches!(operation, FI_BOR | FI_BAND | FI_BXOR | FI_MSWAP);
        let last = if is_bitwise { FI_UINT64 } else { FI_DOUBLE };
        let is_known =
            (FI_INT8..=last).contains(&datatype) && (FI_MIN..=FI_MSWAP).contains(&operation);
        is_known.then_some(Self {
            datatype,
            operation,
        })
    }

    /// That of the type, in bytes.
    pub fn size(self) -> usize {
        match self.datatype {
            FI_INT8 | FI_UINT8 => 1,
            FI_INT16 | FI_UINT16 => 2,
            FI_INT32 | FI_UINT32 | FI_FLOAT => 4,
            _ => 8,
        }
    }

    pub fn has_operand(self) -> bool {
        self.operation != FI_ATOMIC_READ
    }

    pub fn compares(self) -> bool {
        self.operation >= FI_CSWAP
    }

    pub fn outcome(self, value: u64, operand: u64, compare: u64) -> u64 {
        let order = |of| self.order(of, value);
        let swap_if = |condition| if condition { operand } else { value };
        let is_set = |bits| self.order(bits, 0) != Some(Ordering::Equal);
        let truth =
            |is_true| self.combine(0, 0, |_, _| u64::from(is_true), |_, _| f64::from(is_true));
        let bits = match self.operation {
            FI_MIN => swap_if(order(operand).is_some_and(Ordering::is_lt)),
            FI_MAX => swap_if(order(operand).is_some_and(Ordering::is_gt)),
            FI_SUM => self.combine(value, operand, u64::wrapping_add, |a, b| a + b),
            FI_PROD => self.combine(value, operand, u64::wrapping_mul, |a, b| a * b),
            FI_LOR => truth(is_set(value) || is_set(operand)),
            FI_LAND => truth(is_set(value) && is_set(operand)),
            FI_LXOR => truth(is_set(value) != is_set(operand)),
            FI_BOR => value | operand,
            FI_BAND => value & operand,
            FI_BXOR => value ^ operand,
            FI_ATOMIC_WRITE => operand,
            FI_CSWAP => swap_if(order(compare).is_some_and(Ordering::is_eq)),
            FI_CSWAP_NE => swap_if(order(compare).is_none_or(Ordering::is_ne)),
            FI_CSWAP_LE => swap_if(order(compare).is_some_and(Ordering::is_le)),
            FI_CSWAP_LT => swap_if(order(compare).is_some_and(Ordering::is_lt)),
            FI_CSWAP_GE => swap_if(order(compare).is_some_and(Ordering::is_ge)),
            FI_CSWAP_GT => swap_if(order(compare).is_some_and(Ordering::is_gt)),
            FI_MSWAP => operand & compare | value & !compare,
            _ => value,
        };
        bits & self.mask()
    }

    /// The bits that a value has.
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - 8 * self.size())
    }

    fn real(self, bits: u64) -> Option<f64> {
        match self.datatype {
            FI_FLOAT => Some(f32::from_bits(bits as u32).into()),
            FI_DOUBLE => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    fn order(self, a: u64, b: u64) -> Option<Ordering> {
        let signed = |bits: u64| (bits << (64 - 8 * self.size())) as i64;
        match self.datatype {
            FI_FLOAT | FI_DOUBLE => self.real(a).partial_cmp(&self.real(b)),
            FI_INT8 | FI_INT16 | FI_INT32 | FI_INT64 => Some(signed(a).cmp(&signed(b))),
            _ => Some(a.cmp(&b)),
        }
    }

    /// A double has so many digits that rounding through it gives a float's own sum or product.
    fn combine(
        self,
        a: u64,
        b: u64,
        integers: impl Fn(u64, u64) -> u64,
        reals: impl Fn(f64, f64) -> f64,
    ) -> u64 {
        match self.real(a).zip(self.real(b)) {
            None => integers(a, b),
            Some((a, b)) if self.datatype == FI_FLOAT => (reals(a, b) as f32).to_bits().into(),
            Some((a, b)) => reals(a, b).to_bits(),
        }
    }
}
