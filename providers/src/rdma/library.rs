//! Loading rdma-core's libraries.

use tautline_abi::Library;
use tautline_transport::{OpenError, PROVIDERS, Spec};

/// Loads the library that a built-in spec names.
pub fn load(spec: &Spec) -> Result<Library, String> {
    // SAFETY: the file is the vendor's library.
    unsafe { Library::open(spec.select.library.expect("the spec names its library")) }
}

/// Loads libibverbs, which the other two need too.
pub fn load_verbs() -> Result<Library, String> {
    load(
        PROVIDERS
            .iter()
            .find(|spec| spec.name == "verbs")
            .expect("it is built in"),
    )
}

/// Adds the remedy to the failure to load a library that rdma-core has had whole since `release`.
pub fn needs(release: u32, cause: &str) -> OpenError {
    OpenError(format!(
        "needs rdma-core {release} or newer ({cause}); install it, or put it on LD_LIBRARY_PATH"
    ))
}
