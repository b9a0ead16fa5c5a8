//! Tautline as the libfabric provider `tautline`. See `docs/libfabric.md`.
//!
//! [`calls`] turns libfabric's C calls into calls on a [`domain::Domain`], which translates them
//! for the engine. Matching, protocols and the choice of provider are all the engine's.

mod attributes;
mod bell;
mod calls;
mod dialect;
mod domain;
mod mapped;
mod name;
mod selection;
mod status;
mod token;
mod variables;

use name::NAME;
use tautline_abi::libfabric::{fi_context, fi_provider, version};
use tracing::level_filters::LevelFilter;

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("Cargo's version has numbers here"),
    }
}

/// libfabric writes to it.
static mut PROVIDER: fi_provider = OURSELVES;
/// The variables keep their names when the provider takes another's.
static mut OWNER_OF_VARIABLES: fi_provider = OURSELVES;

const OURSELVES: fi_provider = fi_provider {
    version: version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    // libfabric skips a provider that is older than the API asked for, and 2.x only adds to it.
    fi_version: version(2, 0xffff),
    context: fi_context {
        internal: [std::ptr::null_mut(); 4],
    },
    name: NAME.as_ptr(),
    getinfo: calls::getinfo,
    fabric: calls::open_fabric,
    cleanup,
};

extern "C" fn cleanup() {}

/// What libfabric calls when it has loaded the library.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let level = tautline::select::log_level();
    // It fails only if this has run before.
    let _ = tracing_subscriber::fmt()
        .with_max_level(*level.as_ref().unwrap_or(&LevelFilter::WARN))
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .log_internal_errors(false)
        .without_time()
        .try_init();
    if let Err(mistake) = level {
        tracing::warn!("{mistake}");
    }
    // SAFETY: libfabric calls this once, under a lock, and before it reads either structure.
    unsafe {
        variables::define(&raw const OWNER_OF_VARIABLES);
        if let Some(other) = variables::stand_in() {
            PROVIDER.name = other.name.as_ptr();
            // Of two providers with one name, libfabric keeps the later version.
            PROVIDER.version = version(0xffff, 0);
        }
    }
    &raw mut PROVIDER
}
