//! The environment variables that the plug-in heeds, and what `fi_info -g` says of them.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;

use tautline_abi::libfabric::{FI_PARAM_STRING, fi_provider};

use crate::name::NAME;

/// Each is `TAUTLINE_` and its name. libfabric lists it with `FI_` before that, which works too.
const VARIABLES: [(&CStr, &CStr); 6] = [
    (
        c"PROVIDER",
        c"What runs beneath: providers in order of preference, or ^ and those to exclude",
    ),
    (
        c"DEVICE",
        c"The devices to use: RDMA names, interfaces, PCI or IP addresses, or subnets",
    ),
    (
        c"ALLOW_BETA",
        c"1 lets beta providers compete without being named",
    ),
    (
        c"LOG",
        c"off, error, warn (the default), info, debug or trace",
    ),
    (
        c"OFI_NAME",
        c"Stand in for the libfabric provider of this name, such as tcp",
    ),
    (
        c"OFI_TOKEN",
        c"A secret that all share whose endpoints are named by host and port",
    ),
];

pub fn variable(name: &str) -> Option<String> {
    let value =
        |name| Some(std::env::var(name).ok()?.trim().to_owned()).filter(|it| !it.is_empty());
    value(name.to_owned()).or_else(|| value(format!("FI_{name}")))
}

/// The name of the provider that the plug-in stands in for, if any.
pub fn stand_in() -> Option<&'static CStr> {
    static STAND_IN: OnceLock<Option<CString>> = OnceLock::new();
    let read = || {
        let name = variable("TAUTLINE_OFI_NAME")?.to_lowercase();
        // libfabric takes the others for providers that are layered over one.
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && !name.starts_with("ofi_")
            && !name.starts_with("off_");
        if !is_plain {
            tracing::warn!(
                "TAUTLINE_OFI_NAME is {name:?} and has no effect; name one core provider, such as tcp"
            );
        }
        let name = CString::new(name)
            .ok()
            .filter(|name| is_plain && **name != *NAME)?;
        if filter_names(NAME) && !filter_names(&name) {
            tracing::warn!(
                "FI_PROVIDER hides the plug-in, which TAUTLINE_OFI_NAME has renamed; set it to {name:?}"
            );
        }
        Some(name)
    };
    STAND_IN.get_or_init(read).as_deref()
}

fn filter_names(name: &CStr) -> bool {
    names(&std::env::var("FI_PROVIDER").unwrap_or_default(), name)
}

fn names(list: &str, name: &CStr) -> bool {
    let is_it = |item: &str| item.trim().as_bytes().eq_ignore_ascii_case(name.to_bytes());
    !list.trim_start().starts_with('^') && list.split([',', ';']).any(is_it)
}

/// Whether the user or the hints ask for the plug-in. Programs take different paths by the
/// providers that they find, so one that is merely installed must not answer.
pub fn is_asked_for(hinted: &[&str]) -> bool {
    stand_in().is_some() || filter_names(NAME) || hinted.iter().any(|list| names(list, NAME))
}

/// Tells libfabric of the variables.
///
/// # Safety
///
/// libfabric must be loading the plug-in, and `provider` must last as long as that is loaded.
pub unsafe fn define(provider: *const fi_provider) {
    type Define =
        unsafe extern "C" fn(*const fi_provider, *const c_char, c_int, *const c_char, ...) -> c_int;
    // SAFETY: the function has had this signature since libfabric 1.1, and the format fits.
    unsafe {
        // A program may have loaded it in a scope of its own. Failing that, null is the global one.
        let library = libc::dlopen(
            c"libfabric.so.1".as_ptr(),
            libc::RTLD_LAZY | libc::RTLD_NOLOAD,
        );
        let found = libc::dlsym(library, c"fi_param_define".as_ptr());
        if !library.is_null() {
            libc::dlclose(library);
        }
        let Some(define) = std::mem::transmute::<*mut c_void, Option<Define>>(found) else {
            return;
        };
        for (name, help) in VARIABLES {
            let (name, format) = (name.as_ptr(), c"%s. The same as TAUTLINE_%s".as_ptr());
            define(provider, name, FI_PARAM_STRING, format, help.as_ptr(), name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_that_includes_the_name_asks_for_it() {
        for list in ["tautline", "verbs, Tautline", "tautline;^ofi_rxm"] {
            assert!(names(list, NAME), "{list}");
        }
        for list in ["", "tcp", "^tcp,tautline", "^tautline", "tautline2"] {
            assert!(!names(list, NAME), "{list}");
        }
    }
}
