//! What `<pmix.h>` declares, whose ABI the PMIx standard fixes.

use std::ffi::{c_char, c_int};
use std::fmt;

tautline_abi::mirror! {
    const u16 { PMIX_BOOL = 1, PMIX_UINT32 = 14, PMIX_BYTE_OBJECT = 27 }
    const u8 { PMIX_GLOBAL = 3 }
    const u32 { PMIX_RANK_WILDCARD = u32::MAX - 1 }

    struct pmix_proc whole { nspace: [u8; 256], rank: u32 }
    struct pmix_byte_object whole { bytes: *const u8, len: usize = "size" }
    struct pmix_value whole { kind: u16 = "type", data: Data }
    struct pmix_info whole { key: [u8; 512], flags: u32, value: pmix_value }

    /// The client's functions.
    extern Api "PMIx_" {
        fn Init(*mut pmix_proc, *mut pmix_info, usize) -> c_int;
        fn Finalize(*const pmix_info, usize) -> c_int;
        fn Abort(c_int, *const c_char, *mut pmix_proc, usize) -> c_int;
        fn Put(u8, *const c_char, *mut pmix_value) -> c_int;
        fn Commit() -> c_int;
        fn Fence(*const pmix_proc, usize, *const pmix_info, usize) -> c_int;
        fn Get(*const pmix_proc, *const c_char, *const pmix_info, usize, *mut *mut pmix_value) -> c_int;
        fn Error_string(c_int) -> *const c_char;
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Data {
    pub flag: bool,
    pub uint32: u32,
    pub object: pmix_byte_object,
    /// The C union's largest and most aligned members.
    _extent: ([usize; 3], [u64; 0]),
}

impl tautline_abi::CType for Data {}

impl fmt::Debug for Data {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Data")
    }
}
