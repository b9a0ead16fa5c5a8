//! What this build can offer, known at compile time.

use tautline_transport::{Caps, PROVIDERS, Profile, Spec};

/// Whether this build has the driver of a built-in spec.
pub const fn is_compiled(spec: &Spec) -> bool {
    tautline_transport::is_compiled::<tautline_providers::Builtin>(spec)
}

/// What this build adds to every provider, on a host that has a GPU.
pub const WITH_GPU: Caps = if cfg!(feature = "cuda") {
    Caps::HMEM
} else {
    Caps::NONE
};

/// Whether some provider in this build meets the profile. See
/// [`assert_profile!`](crate::assert_profile).
pub const fn build_meets(profile: &Profile) -> bool {
    let required = profile.required.difference(WITH_GPU);
    let (profile, mut specs) = (
        Profile {
            required,
            ..*profile
        },
        PROVIDERS,
    );
    while let [spec, rest @ ..] = specs {
        if is_compiled(spec) && profile.is_met_by(spec) {
            return true;
        }
        specs = rest;
    }
    false
}

/// Stops the build unless some enabled provider meets a [`Profile`].
///
/// ```
/// use tautline::select::Profile;
///
/// tautline::assert_profile!(Profile::RPC);
/// ```
///
/// No provider has that many bits of tag, so this does not compile:
///
/// ```compile_fail,E0080
/// use tautline::select::Profile;
///
/// tautline::assert_profile!(Profile { limits: &[("tag_bits", 65)], ..Profile::RPC });
/// ```
#[macro_export]
macro_rules! assert_profile {
    ($profile:expr $(,)?) => {
        const _: () = ::core::assert!(
            $crate::select::build_meets(&$profile),
            "{}",
            ::core::concat!(
                "no enabled provider meets ",
                ::core::stringify!($profile),
                "; `tautline providers --profile NAME` lists those that do, with their features"
            )
        );
    };
}
