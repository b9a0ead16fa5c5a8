//! The environment variables that the plug-in heeds, and what `fi_info -g` says of them.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;

use tautline::select::variable;
use tautline_abi::libfabric::{FI_PARAM_STRING, fi_provider};

use crate::name::NAME;

/// Each is `TAUTLINE_` and its name. libfabric lists it with `FI_` before that, which works too.
const VARIABLES: [(&CStr, &CStr); 9] = [
    (
        c"PROVIDER",
        c"What runs beneath: providers in order of preference, or ^ and those to exclude",
    ),
    (
        c"DEVICE",
        c"The device to use: an RDMA name, an interface, a PCI or IP address, or a subnet",
    ),
    (c"PORTS", c"LOW-HIGH, the ports to listen on"),
    (
        c"ALLOW_BETA",
        c"1 lets beta providers compete without being named",
    ),
    (
        c"PROGRESS",
        c"auto (the default), or manual for no progress thread",
    ),
    (
        c"UNREACHABLE_AFTER",
        c"Seconds after which a peer that is waited for and silent is given up",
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

/// The provider that the plug-in stands in for.
pub struct StandIn {
    /// What it registers as. Of `tcp;ofi_rxm`, that is the layer.
    pub name: CString,
    /// The provider under that layer, which libfabric puts before the name in each answer.
    pub beneath: Option<CString>,
}

impl StandIn {
    fn parse(text: &str) -> Option<Self> {
        let word = |word: &str, is_layer| {
            let word = word.trim().to_lowercase();
            let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let fits = is_plain && !word.is_empty() && word.starts_with("ofi_") == is_layer;
            CString::new(word).ok().filter(|_| fits)
        };
        Some(match text.split_once(';') {
            None => Self {
                name: word(text, false)?,
                beneath: None,
            },
            Some((beneath, layer)) => Self {
                name: word(layer, true)?,
                beneath: Some(word(beneath, false)?),
            },
        })
    }

    /// The name by which filters and hints choose it.
    fn core(&self) -> &CStr {
        self.beneath.as_ref().unwrap_or(&self.name)
    }
}

pub fn stand_in() -> Option<&'static StandIn> {
    static STAND_IN: OnceLock<Option<StandIn>> = OnceLock::new();
    let read = || {
        let text = variable("TAUTLINE_OFI_NAME")?;
        let Some(other) = StandIn::parse(&text) else {
            tracing::warn!(
                "TAUTLINE_OFI_NAME is {text:?} and has no effect; \
                 name one provider, such as tcp or verbs;ofi_rxm"
            );
            return None;
        };
        if filter_names(NAME) && !filter_names(other.core()) {
            tracing::warn!(
                "FI_PROVIDER hides the plug-in, which TAUTLINE_OFI_NAME has renamed; set it to {text:?}"
            );
        }
        (*other.name != *NAME).then_some(other)
    };
    STAND_IN.get_or_init(read).as_ref()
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
pub fn is_asked_for(provider: &str, fabric: &str) -> bool {
    match stand_in() {
        // libfabric asks a layer whichever provider the hints want beneath it.
        Some(other) => provider.is_empty() || names(provider, other.core()),
        None => filter_names(NAME) || names(provider, NAME) || names(fabric, NAME),
    }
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
    fn a_stand_in_is_a_provider_with_or_without_a_layer() {
        let layered = StandIn::parse("TCP; ofi_rxm").unwrap();
        assert_eq!((&*layered.name, layered.core()), (c"ofi_rxm", c"tcp"));
        assert_eq!(StandIn::parse("efa").unwrap().core(), c"efa");
        for text in ["ofi_rxm", "tcp,verbs", "tcp;verbs", ";ofi_rxm", "^tcp"] {
            assert!(StandIn::parse(text).is_none(), "{text}");
        }
    }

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
