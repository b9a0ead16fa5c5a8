//! Named sets of capabilities and limits that a kind of program needs.

use crate::{Caps, Spec};

/// What the engine allows on any link, unless a spec states less.
const ENGINE_LIMITS: &[(&str, usize)] = &[("tag_bits", 64), ("immediate_bits", 64)];

/// What a kind of program needs of a provider. The constants come from `specs/profiles/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Its name, as `--profile` takes it.
    pub name: &'static str,
    /// One line on whom it is for.
    pub summary: &'static str,
    /// Capabilities that the program cannot do without.
    pub required: Caps,
    /// Capabilities that it uses if they are there.
    pub preferred: Caps,
    /// The least value of each named limit. A limit that a spec does not state does not bind it.
    pub limits: &'static [(&'static str, usize)],
}

tautline_macros::builtin_profiles!(crate);

impl Profile {
    /// Whether this provider, by itself, has everything that the profile requires.
    pub const fn is_met_by(&self, spec: &Spec) -> bool {
        spec.offered().contains(self.required) && self.unmet_limit(spec).is_none()
    }

    /// The first limit that falls short: its name, the provider's value and the profile's.
    pub const fn unmet_limit(&self, spec: &Spec) -> Option<(&'static str, usize, usize)> {
        let engine = Spec {
            limits: ENGINE_LIMITS,
            ..*spec
        };
        let mut limits = self.limits;
        while let [(name, needed), rest @ ..] = limits {
            if let (Some(value), _) | (None, Some(value)) = (spec.limit(name), engine.limit(name))
                && value < *needed
            {
                return Some((name, value, *needed));
            }
            limits = rest;
        }
        None
    }
}
