//! The specs that ship with Tautline.

use crate::{Errors, Source, Spec, check, diagnostic::unknown};

/// Name and text of each file.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/builtin.rs"));

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    FILES.iter().map(|(name, _)| *name)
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

/// Every built-in spec in selection order: highest priority first.
///
/// # Errors
///
/// Every fault in the files under `specs/`.
pub fn builtins() -> Result<Vec<Spec>, Errors> {
    let mut specs = check(FILES.iter().map(source))?;
    specs.sort_by_key(|spec| std::cmp::Reverse(spec.priority));
    Ok(specs)
}
