//! Rust's types as `prelude.hpp` spells them.

use std::ffi::c_void;

/// A type that crosses into C.
pub trait CType {
    /// The second argument of `agrees`, if the type is checked by more than its size.
    fn shape() -> Option<String> {
        None
    }

    /// What a pointer to it must point to in C.
    fn pointee() -> &'static str {
        "anything"
    }
}

/// A type for which zero bytes are a value.
///
/// # Safety
///
/// They must be.
pub unsafe trait Zeroable: Sized {
    /// That value.
    #[inline(always)]
    fn zeroed() -> Self {
        // SAFETY: the implementer vouches for it.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl CType for $type {
            fn shape() -> Option<String> {
                Some(format!("integer<{}> *", size_of::<Self>()))
            }
        }

        // SAFETY: zero is an integer, and false.
        unsafe impl Zeroable for $type {}
    )*};
}

integers!(bool i8 u8 i16 u16 i32 u32 i64 u64 isize usize);

macro_rules! pointers {
    ($($mutability:ident)*) => {$(
        impl<T: CType> CType for *$mutability T {
            fn shape() -> Option<String> {
                Some(format!("pointer<{}> *", T::pointee()))
            }
        }

        // SAFETY: it is then null.
        unsafe impl<T> Zeroable for *$mutability T {}
    )*};
}

pointers!(const mut);

macro_rules! functions {
    ($($first:ident $($rest:ident)*)?) => {
        functions!(@one $($first $($rest)*)?);
        $(functions!($($rest)*);)?
    };
    (@one $($argument:ident)*) => {
        impl<R: CType, $($argument: CType),*> CType for unsafe extern "C" fn($($argument),*) -> R {
            fn shape() -> Option<String> {
                let arguments: &[String] = &[$($argument::shape()?),*];
                Some(format!("{} (*)({})", R::shape()?, arguments.join(", ")))
            }
        }

        // SAFETY: it is then `None`.
        unsafe impl<R, $($argument),*> Zeroable for Option<unsafe extern "C" fn($($argument),*) -> R> {}
    };
}

functions!(A B C D E F G H I J K L M N O P Q);

impl CType for () {
    fn shape() -> Option<String> {
        Some("void".into())
    }
}

impl<T: CType> CType for Option<T> {
    fn shape() -> Option<String> {
        T::shape()
    }
}

impl CType for c_void {}
impl CType for libc::iovec {}
impl<T, const N: usize> CType for [T; N] {}

// SAFETY: it is nothing but its elements.
unsafe impl<T: Zeroable, const N: usize> Zeroable for [T; N] {}

/// C++17 source that includes `headers`, and compiles only if all `conditions` hold.
pub fn source(headers: &[&str], conditions: &[String]) -> String {
    let includes = headers.iter().map(|name| format!("#include <{name}>\n"));
    let assertions = conditions
        .iter()
        .map(|holds| format!("static_assert({holds});\n"));
    let prelude = include_str!("prelude.hpp").to_owned();
    [prelude]
        .into_iter()
        .chain(includes)
        .chain(assertions)
        .collect()
}
