//! What a spec says of a provider, as constants.

use std::fmt;

use crate::{Caps, Selection};

/// Every built-in spec in selection order, whether or not its provider is compiled in.
pub const PROVIDERS: &[Spec] = tautline_macros::builtin_specs!(crate);

/// A provider's description, generated from its spec by `provider!`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    /// The provider's name.
    pub name: &'static str,
    /// One line on what carries the bytes.
    pub summary: &'static str,
    /// Whether it may be chosen unasked.
    pub status: Status,
    /// Its rank in selection; higher wins.
    pub priority: u32,
    /// Marks its entry in an address. Providers that talk to each other share one.
    pub wire_id: u8,
    /// How it was tested.
    pub tested_on: &'static str,
    /// What it does without the engine's help.
    pub caps: Caps,
    /// What its link promises.
    pub link: Link,
    /// Which devices it serves, and what it needs of the host.
    pub select: Selection,
    /// Each limit's name and value.
    pub limits: &'static [(&'static str, usize)],
}

impl Spec {
    /// What a program gets: the native capabilities, and those that the engine emulates.
    pub const fn offered(&self) -> Caps {
        self.caps.union(Caps::EMULATED)
    }

    /// The limit called `name`, if the spec has one.
    pub const fn limit(&self, name: &str) -> Option<usize> {
        let mut limits = self.limits;
        while let [(known, value), rest @ ..] = limits {
            if known.as_bytes().eq_ignore_ascii_case(name.as_bytes()) {
                return Some(*value);
            }
            limits = rest;
        }
        None
    }
}

/// Whether a provider may be chosen unasked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    /// It may.
    Stable,
    /// Only when named or allowed.
    Beta,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stable => "stable",
            Self::Beta => "beta",
        })
    }
}

/// What a link promises about the frames it carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    /// Each arrives exactly once.
    pub reliable: bool,
    /// Those from one sender arrive in the order sent.
    pub ordered: bool,
    /// The link itself drops any that were damaged on the way.
    pub checked: bool,
}

/// A type that stands for a spec: the `Provider` that `provider!` generates, or a driver.
pub trait Described {
    /// The spec.
    const SPEC: &'static Spec;
}

tautline_macros::capability_markers!(crate);
