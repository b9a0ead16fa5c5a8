//! The variables that steer selection and logging.

use std::collections::BTreeMap;

use tracing::level_filters::LevelFilter;

use super::InputError;

pub(super) const PROVIDER: &str = "TAUTLINE_PROVIDER";
pub(super) const FI_PROVIDER: &str = "FI_PROVIDER";
pub(super) const DEVICE: &str = "TAUTLINE_DEVICE";
pub(super) const ALLOW_BETA: &str = "TAUTLINE_ALLOW_BETA";
const LOG: &str = "TAUTLINE_LOG";
const FI_LOG_LEVEL: &str = "FI_LOG_LEVEL";
const OURS: &[&str] = &[
    PROVIDER,
    FI_PROVIDER,
    DEVICE,
    ALLOW_BETA,
    LOG,
    FI_LOG_LEVEL,
    "TAUTLINE_PROGRESS",
    "TAUTLINE_PORTS",
    "TAUTLINE_SHM_DIR",
    "TAUTLINE_UNREACHABLE_AFTER",
    "TAUTLINE_IB_PKEY",
    "TAUTLINE_IB_SL",
    "TAUTLINE_IB_TRAFFIC_CLASS",
    "TAUTLINE_IB_TIMEOUT",
    "TAUTLINE_IB_CONNECTIONS",
];

/// The process's variables, without the empty ones.
pub(super) fn variables() -> BTreeMap<String, String> {
    let all: Vec<_> = std::env::vars_os().collect();
    non_empty((all.iter()).map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy())))
}

pub(super) fn non_empty<S: AsRef<str>>(
    variables: impl IntoIterator<Item = (S, S)>,
) -> BTreeMap<String, String> {
    let trimmed = |(name, value): (S, S)| (name.as_ref().into(), value.as_ref().trim().into());
    let mut variables: BTreeMap<String, String> = variables.into_iter().map(trimmed).collect();
    variables.retain(|_, value| !value.is_empty());
    // libfabric lists a provider's variables only under this prefix.
    for (name, value) in variables.clone() {
        if let Some(ours) = name
            .strip_prefix("FI_")
            .filter(|name| name.starts_with("TAUTLINE_"))
        {
            variables.entry(ours.into()).or_insert(value);
        }
    }
    variables
}

/// A variable's value without the spaces around it, unless that is empty. `FI_TAUTLINE_X` stands in
/// for `TAUTLINE_X`.
pub fn variable(name: &str) -> Option<String> {
    variables().remove(name)
}

/// A warning, if `name` is almost one of ours.
pub(super) fn near_miss(name: &str) -> Option<String> {
    if OURS.contains(&name) {
        return None;
    }
    let upper = name.to_uppercase();
    // `AI_PROVIDER` and `CI_PROVIDER` are one letter away too, and belong to other programs.
    let could_be_libfabric = ["FI", "IF_", "OFI_"].iter().any(|p| upper.starts_with(p));
    let meant = OURS.iter().copied().find(|ours| {
        (could_be_libfabric || !ours.starts_with("FI_"))
            && upper.len().abs_diff(ours.len()) <= 2
            && strsim::damerau_levenshtein(&upper, ours) <= 2
    });
    let meant = meant.or((upper == "TAUTLINE_LOG_LEVEL").then_some(LOG))?;
    Some(format!(
        "{name} is set and has no effect; did you mean {meant}?"
    ))
}

/// The log level that `TAUTLINE_LOG` asks for, else `FI_LOG_LEVEL`, else `warn`.
///
/// The library only emits `tracing` events. This is for programs that install a subscriber.
///
/// # Errors
///
/// If `TAUTLINE_LOG` names no level.
pub fn log_level() -> Result<LevelFilter, InputError> {
    let variables = variables();
    if let Some(level) = variables.get(LOG) {
        return level.parse().map_err(|_| {
            InputError::new(format!(
                "{LOG} is {level:?}; use off, error, warn, info, debug or trace"
            ))
        });
    }
    // libfabric's order is warn, trace, info, debug, and it reads any other word as warn.
    let level = variables.get(FI_LOG_LEVEL).map(|l| l.to_lowercase());
    Ok(match level.as_deref() {
        Some("trace" | "info") => LevelFilter::INFO,
        Some("debug") => LevelFilter::TRACE,
        _ => LevelFilter::WARN,
    })
}
