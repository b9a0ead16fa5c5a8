//! `tautline spec check`.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Element, Level, Origin, Renderer, Snippet};
use anyhow::Result;
use serde_json::{Value, json};
use tautline_specs::{Diagnostic, Errors, Location, Source};

use crate::exit::Usage;
use crate::output::Output;

const LONGEST_LINE: usize = 400;

pub fn run(files: &[PathBuf], out: Output) -> Result<()> {
    let (mut sources, mut problems, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    // `specs/*.toml` also matches the manifest of the crate that holds the specs.
    let is_manifest = |file: &Path| file.ends_with("Cargo.toml");
    let skip_manifests = !files.iter().all(|file| is_manifest(file));
    for file in files {
        if skip_manifests && is_manifest(file) {
            note(&format!(
                "note: skipped {}, which is not a spec",
                file.display()
            ));
        } else if seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())) {
            match read(file) {
                Ok(source) => sources.push(source),
                Err(Usage(message)) => {
                    note(&format!("error: {message}"));
                    problems.push(json!({"file": file.display().to_string(), "message": message}));
                }
            }
        }
    }

    let paths: Vec<_> = sources
        .iter()
        .map(|source| source.path().to_owned())
        .collect();
    let (specs, errors) = match tautline_specs::check(sources) {
        Ok(specs) => (specs, Errors::default()),
        Err(errors) => (Vec::new(), errors),
    };
    let unreadable = problems.len();
    problems.extend(errors.diagnostics.iter().map(describe));
    let checked = || paths.iter().zip(&specs);
    if out.json {
        let specs: Vec<_> = checked()
            .map(|(file, spec)| json!({"file": file, "name": &*spec.name}))
            .collect();
        out.line(json!({"ok": problems.is_empty(), "specs": specs, "errors": problems}))?;
    } else {
        checked().try_for_each(|(file, spec)| out.line(format!("{file}: ok ({})", spec.name)))?;
    }
    if problems.is_empty() {
        Ok(())
    } else {
        Err(report(&errors, unreadable).into())
    }
}

pub fn read(file: &Path) -> Result<Source, Usage> {
    let shown = file.display();
    Source::read(file, shown.to_string())
        .map_err(|cause| Usage(format!("cannot read {shown}: {cause}")))
}

/// Prints each error with the text at fault, and returns their sum with `others` reported before.
pub fn report(errors: &Errors, others: usize) -> Usage {
    for error in &errors.diagnostics {
        let mut group = Level::ERROR
            .primary_title(&error.message)
            .element(excerpt(&error.at, None));
        if let Some(other) = &error.other {
            group = group.element(excerpt(other, Some("the other is here")));
        }
        note(&format!("{}\n", Renderer::plain().render(&[group])));
    }
    Usage(match errors.diagnostics.len() + others {
        count if errors.truncated => format!("stopped after {count} faults"),
        1 => "found 1 fault".to_owned(),
        count => format!("found {count} faults"),
    })
}

/// Points at the text, unless there is none or its line is too long to be of help.
fn excerpt<'a>(at: &'a Location, context: Option<&'a str>) -> Element<'a> {
    let (path, (text, span), (line, column)) = (at.source.path(), at.line(), at.line_and_column());
    if at.span == (0..0) || text.len() > LONGEST_LINE {
        return Origin::path(path).line(line).char_column(column).into();
    }
    let kind = context.map_or(AnnotationKind::Primary, |_| AnnotationKind::Context);
    Snippet::source(text)
        .path(path)
        .line_start(line)
        .annotation(kind.span(span).label(context))
        .into()
}

fn describe(error: &Diagnostic) -> Value {
    let place = |at: &Location| {
        let (line, column) = at.line_and_column();
        json!({"file": at.source.path(), "line": line, "column": column})
    };
    let mut value = place(&error.at);
    value["message"] = error.message.as_str().into();
    value["other"] = error.other.as_ref().map(place).into();
    value
}

fn note(text: &str) {
    // If standard error is gone, the exit status still tells.
    let _ = writeln!(io::stderr(), "{}", crate::output::printable_lines(text));
}
