//! Errors in specs, and their collection.

use std::cell::RefCell;
use std::fmt;

use crate::Location;

/// The longest name, and so the most of a text that a message repeats.
pub(crate) const MAX_NAME_LEN: usize = 64;

/// One thing wrong with a spec.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    /// Where it is.
    pub at: Location,
    /// The cause and, where there is one, the remedy.
    pub message: String,
    /// For a clash, the other party.
    pub other: Option<Location>,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.at, self.message)?;
        match &self.other {
            Some(other) => write!(f, " (the other is at {other})"),
            None => Ok(()),
        }
    }
}

/// Everything wrong with the specs given, in file order. Prints one error a line.
#[derive(Clone, Debug, Default)]
pub struct Errors {
    /// At most [`Errors::MAX`] errors.
    pub diagnostics: Vec<Diagnostic>,
    /// Whether there were more than that.
    pub truncated: bool,
}

impl Errors {
    /// How many errors one check keeps.
    pub const MAX: usize = 200;
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines: Vec<_> = self.diagnostics.iter().map(ToString::to_string).collect();
        if self.truncated {
            lines.push(format!("stopped after {} errors", Self::MAX));
        }
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Errors {}

/// Collects errors, so that checking goes on after the first.
#[derive(Default)]
pub(crate) struct Sink(RefCell<Errors>);

impl Sink {
    pub fn error(&self, at: &Location, message: impl Into<String>) {
        self.push(at, message.into(), None);
    }

    pub fn clash(&self, at: &Location, other: &Location, message: String) {
        self.push(at, message, Some(other.clone()));
    }

    /// Reports that `name` is not among the `known` names of its kind.
    pub fn unknown<'a>(
        &self,
        at: &Location,
        kind: &str,
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) {
        // Suggestions are costly, so do not compute those that nobody will see.
        if !self.0.borrow().truncated {
            self.error(at, unknown(kind, name, known));
        }
    }

    fn push(&self, at: &Location, message: String, other: Option<Location>) {
        let errors = &mut *self.0.borrow_mut();
        if errors.truncated {
            return;
        }
        // A faulty name may hold anything, and a message is one line that is safe to print.
        let message = message.replace(char::is_control, "\u{fffd}");
        // A parent's mistake is found again in each spec that inherits it.
        let repeated = errors.diagnostics.iter().any(|seen| {
            seen.at.span == at.span
                && seen.message == message
                && seen.at.source.path() == at.source.path()
        });
        if repeated {
            return;
        }
        if errors.diagnostics.len() == Errors::MAX {
            errors.truncated = true;
        } else {
            errors.diagnostics.push(Diagnostic {
                at: at.clone(),
                message,
                other,
            });
        }
    }

    pub fn finish(self) -> Result<(), Errors> {
        let mut errors = self.0.into_inner();
        if errors.diagnostics.is_empty() {
            return Ok(());
        }
        errors
            .diagnostics
            .sort_by_key(|error| (error.at.source.path().to_owned(), error.at.span.start));
        Err(errors)
    }
}

/// Text from a spec as a message shows it: in backticks, escaped and short.
pub(crate) fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(MAX_NAME_LEN)];
    let cut = if shown.len() < text.len() { "..." } else { "" };
    format!("`{}{cut}`", shown.escape_debug())
}

/// Says that `name` is unknown, and gives the nearest known name or else all of them.
pub(crate) fn unknown<'a>(
    kind: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    let known: Vec<_> = known
        .into_iter()
        .filter(|known| known.len() <= MAX_NAME_LEN)
        .collect();
    let typed = name[..name.floor_char_boundary(MAX_NAME_LEN)]
        .trim()
        .to_lowercase();
    let nearest = known
        .iter()
        .map(|known| (strsim::osa_distance(&typed, known), known))
        .filter(|(distance, known)| *distance <= known.len().div_ceil(4))
        .min();
    let remedy = match nearest {
        Some((_, nearest)) => format!("did you mean `{nearest}`?"),
        None if known.is_empty() => "none is defined".to_owned(),
        None => format!("expected one of: {}", known.join(", ")),
    };
    format!("unknown {kind} {}; {remedy}", quoted(name))
}
