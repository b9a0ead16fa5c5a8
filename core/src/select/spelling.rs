//! Suggesting what a mistyped name meant.

/// Says that `typed` is no known name, and suggests the nearest.
pub(super) fn unknown(kind: &str, typed: &str, known: &[&str]) -> String {
    let normal = &typed.to_lowercase();
    // Edit distance is quadratic, and no long text is near a name.
    let candidates = if normal.len() <= 64 { known } else { &[] };
    let nearest = (candidates.iter())
        .map(|name| {
            let shortened = normal.len() > 2 && name.starts_with(normal.as_str());
            let edits = strsim::damerau_levenshtein(normal, name);
            (if shortened { edits.min(2) } else { edits }, name)
        })
        .filter(|&(edits, _)| edits <= 2 && edits < normal.len())
        .min_by_key(|&(edits, _)| edits);
    let typed: String = typed
        .chars()
        .take(64)
        .flat_map(char::escape_debug)
        .collect();
    match nearest {
        Some((_, name)) => format!("unknown {kind} `{typed}`; did you mean `{name}`?"),
        None => format!("unknown {kind} `{typed}`; choose from {}", known.join(", ")),
    }
}

/// Escapes the control characters that a name may hold, so that a terminal does not obey them.
pub(super) fn printable(text: impl AsRef<str>) -> String {
    let escaped = |c: char| match c.is_control() {
        true => c.escape_debug().to_string(),
        false => c.into(),
    };
    text.as_ref().chars().map(escaped).collect()
}
