//! Sets of capabilities.

use std::fmt;
use std::ops::{BitOr, BitOrAssign};
use std::str::FromStr;

/// A set of capabilities.
///
/// It parses from names in any letter case, with or without `FI_`, between commas, bars or spaces.
///
/// ```
/// use tautline_descriptor::Caps;
///
/// let caps: Caps = "FI_TAGGED | rma".parse()?;
/// assert_eq!(caps, Caps::TAGGED | Caps::RMA);
/// assert_eq!(caps.to_string(), "tagged,rma");
/// # Ok::<(), tautline_descriptor::UnknownCapability>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Caps(u32);

tautline_macros::capabilities!(crate);

impl Caps {
    /// The empty set.
    pub const NONE: Self = Self(0);

    /// Whether every capability of `other` is in this set.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether the set is empty.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The capabilities in either set.
    #[inline]
    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The capabilities in both sets.
    #[inline]
    #[must_use]
    pub const fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// The capabilities in this set but not in `other`.
    #[inline]
    #[must_use]
    pub const fn difference(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Each capability as a set of its own.
    pub fn iter(self) -> impl Iterator<Item = Self> {
        self.named().map(|(_, cap)| cap)
    }

    /// The name of each capability.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.named().map(|(name, _)| name)
    }

    fn named(self) -> impl Iterator<Item = (&'static str, Self)> {
        Self::NAMED
            .iter()
            .copied()
            .filter(move |(_, cap)| self.contains(*cap))
    }
}

impl BitOr for Caps {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

impl BitOrAssign for Caps {
    fn bitor_assign(&mut self, other: Self) {
        *self = self.union(other);
    }
}

impl FromIterator<Caps> for Caps {
    /// The union of the sets.
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        sets.into_iter().fold(Self::NONE, Self::union)
    }
}

impl fmt::Display for Caps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.names().collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Caps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Caps({self})")
    }
}

impl FromStr for Caps {
    type Err = UnknownCapability;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let words = text.split(|c: char| c == ',' || c == '|' || c.is_whitespace());
        words
            .filter(|word| !word.is_empty())
            .try_fold(Self::NONE, |caps, word| {
                let lower = word.to_ascii_lowercase();
                let name = lower.strip_prefix("fi_").unwrap_or(&lower);
                match Self::NAMED.iter().find(|(known, _)| *known == name) {
                    Some((_, cap)) => Ok(caps | *cap),
                    None => Err(UnknownCapability(word.to_owned())),
                }
            })
    }
}

/// A word that names no capability.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown capability {0:?}; expected one of: {known}", known = Caps(!0).to_string().replace(',', ", "))]
pub struct UnknownCapability(pub String);
