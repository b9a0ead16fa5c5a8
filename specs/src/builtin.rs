//! The specs that ship with Tautline.

use crate::Source;
use crate::diagnostic::unknown;

/// Name and text of each file.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/builtin.rs"));

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    FILES.iter().map(|(name, _)| *name)
}

pub(crate) fn sources() -> impl Iterator<Item = Source> {
    FILES.iter().map(source)
}

fn source((name, text): &(&str, &str)) -> Source {
    Source::new(format!("specs/{name}.toml"), *text)
}

/// The text of the built-in spec `name`.
///
/// # Errors
///
/// If there is none, with a message that says which names exist.
pub fn builtin_source(name: &str) -> Result<Source, String> {
    let file = FILES.iter().find(|(known, _)| *known == name);
    file.map(source)
        .ok_or_else(|| unknown("built-in spec", name, names()))
}
