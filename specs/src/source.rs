//! Spec files, and places in them.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// The text of one spec, with the path that errors show for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    path: String,
    text: String,
}

impl Source {
    /// The largest spec, in bytes.
    pub const MAX_LEN: usize = 256 * 1024;

    /// A spec held in memory.
    pub fn new(path: impl Into<String>, text: impl AsRef<str>) -> Self {
        let text = text.as_ref().trim_start_matches('\u{feff}').to_owned();
        Self {
            path: path.into(),
            text,
        }
    }

    /// Reads the file at `path`, which errors will call `shown_as`.
    ///
    /// # Errors
    ///
    /// If it cannot be read, is longer than [`Source::MAX_LEN`], or is not UTF-8.
    pub fn read(path: &Path, shown_as: impl Into<String>) -> io::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(Self::MAX_LEN as u64 + 1)
            .read_to_end(&mut bytes)?;
        if bytes.len() > Self::MAX_LEN {
            return Err(io::Error::new(
                io::ErrorKind::FileTooLarge,
                Self::too_long(),
            ));
        }
        let text = str::from_utf8(&bytes).map_err(|cause| {
            let message = format!("it is not UTF-8 text ({cause}); save it as UTF-8");
            io::Error::new(io::ErrorKind::InvalidData, message)
        })?;
        Ok(Self::new(shown_as, text))
    }

    pub(crate) fn too_long() -> String {
        format!("a spec may be at most {} KiB long", Self::MAX_LEN / 1024)
    }

    /// The path that errors show.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The TOML.
    pub fn text(&self) -> &str {
        &self.text
    }
}

/// A stretch of a spec. Prints as `file:line:column`.
#[derive(Clone)]
pub struct Location {
    /// The file.
    pub source: Arc<Source>,
    /// Byte offsets into its text, on character boundaries.
    pub span: Range<usize>,
}

impl Location {
    pub(crate) fn new(source: &Arc<Source>, span: Range<usize>) -> Self {
        let text = source.text();
        let span = text.floor_char_boundary(span.start)..text.ceil_char_boundary(span.end);
        Self {
            source: source.clone(),
            span,
        }
    }

    /// The line on which it starts, and the part of that line that it covers.
    pub fn line(&self) -> (&str, Range<usize>) {
        let text = &self.source.text;
        let start = text[..self.span.start]
            .rfind('\n')
            .map_or(0, |newline| newline + 1);
        let line = text[start..].lines().next().unwrap_or_default();
        let within = |offset: usize| line.len().min(offset - start);
        (line, within(self.span.start)..within(self.span.end))
    }

    /// Line and column of the first character, both counted from 1.
    pub fn line_and_column(&self) -> (usize, usize) {
        let before = &self.source.text[..self.span.start];
        let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
        (
            before.matches('\n').count() + 1,
            before[line_start..].chars().count() + 1,
        )
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (line, column) = self.line_and_column();
        write!(f, "{}:{line}:{column}", self.source.path)
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
