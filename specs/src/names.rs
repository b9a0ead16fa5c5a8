//! Names in a spec. Most become Rust identifiers, so they must be valid and distinct as such.

use std::collections::HashMap;
use std::fmt;
use std::ops::Deref;

use crate::Location;
use crate::diagnostic::{MAX_NAME_LEN, Sink, quoted};

/// A name, and where the spec gives it.
#[derive(Clone, Debug)]
pub struct Name {
    text: String,
    /// Where it is written.
    pub at: Location,
}

impl Name {
    pub(crate) fn new(text: &str, at: Location) -> Self {
        Self {
            text: text.to_owned(),
            at,
        }
    }

    /// Checks that this is lower-case words joined by `separator`.
    pub(crate) fn check(&self, separator: char, errors: &Sink) -> bool {
        let is_word = |word: &str| {
            !word.is_empty()
                && word
                    .bytes()
                    .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
        };
        let cause = if self.len() > MAX_NAME_LEN {
            format!("it is longer than {} characters", MAX_NAME_LEN)
        } else if !self.starts_with(|c: char| c.is_ascii_lowercase())
            || !self.split(separator).all(is_word)
        {
            format!(
                "use lower-case letters and digits, a letter first, with `{separator}` between words"
            )
        } else if ["self", "super", "crate"].contains(&&**self) {
            "Rust reserves it".to_owned()
        } else {
            return true;
        };
        errors.error(
            &self.at,
            format!("{} cannot be a name: {cause}", quoted(self)),
        );
        false
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

/// One Rust namespace that generated items share.
pub(crate) struct Scope<'a> {
    /// Each identifier, with the name that gave rise to it unless the generator always emits it.
    taken: HashMap<String, Option<Name>>,
    errors: &'a Sink,
}

impl<'a> Scope<'a> {
    pub fn new(reserved: &[&str], errors: &'a Sink) -> Self {
        let taken = reserved
            .iter()
            .map(|&word| (word.to_owned(), None))
            .collect();
        Self { taken, errors }
    }

    /// Claims the identifiers that are generated for `name`.
    pub fn claim(&mut self, name: &Name, identifiers: impl IntoIterator<Item = String>) {
        for identifier in identifiers {
            let Some(holder) = self.taken.get(&identifier) else {
                self.taken.insert(identifier, Some(name.clone()));
                continue;
            };
            return match holder {
                None => {
                    let message =
                        format!("the generated code needs the name `{name}`; choose another");
                    self.errors.error(&name.at, message);
                }
                Some(other) if **other == **name => {
                    let message = format!("the name `{name}` is used twice");
                    self.errors.clash(&name.at, &other.at, message);
                }
                Some(other) => {
                    let message =
                        format!("`{name}` and `{other}` generate the same Rust name; rename one");
                    self.errors.clash(&name.at, &other.at, message);
                }
            };
        }
    }

    /// Claims a type's name, from which camel case drops the underscores.
    pub fn claim_type(&mut self, name: &Name) {
        self.claim(name, [name.replace('_', "")]);
    }
}
