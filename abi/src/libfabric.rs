//! The part of libfabric's C ABI that Tautline's bridge and plug-in use.
//!
//! Every item has its C name and is documented by libfabric's manual. Structures are as of
//! libfabric 1.17; later releases only append to them, so never assume that one from the library
//! ends where its mirror does.
#![allow(non_camel_case_types, missing_docs)]

mod constants;
mod structures;

pub use constants::*;
pub use structures::*;
pub use version_2::*;

mod version_2 {
    crate::mirror! {
        const std::ffi::c_int {
            FI_PROGRESS_CONTROL_UNIFIED = 3,
            FI_OPT_CUDA_API_PERMITTED = 10,
            FI_OPT_EFA_EMULATED_READ = 1 - (0xefa << 16),
            FI_OPT_EFA_EMULATED_WRITE = 2 - (0xefa << 16),
        }
    }
}

/// `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// C++ conditions that hold if the headers of this major release agree with the mirror.
pub fn c_conditions(major: u32) -> Vec<String> {
    let mut all = [constants::c_conditions(), structures::c_conditions()].concat();
    all.push(format!("FI_MAJOR_VERSION == {major}"));
    if major >= 2 {
        all.extend(version_2::c_conditions());
        all.push(format!(
            "offsetof(struct fi_cq_err_entry, src_addr) == {CQ_ERR_SRC_ADDR}"
        ));
    }
    all
}
