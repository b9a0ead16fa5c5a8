//! Sends `tracing` events to standard error.

use tracing::level_filters::LevelFilter;

/// Starts logging at the level in `TAUTLINE_LOG`, else `FI_LOG_LEVEL`, else `warn`.
pub fn init() {
    let level = tautline::select::log_level();
    tracing_subscriber::fmt()
        .with_max_level(level.clone().unwrap_or(LevelFilter::WARN))
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .with_target(false)
        .without_time()
        .init();
    if let Err(mistake) = level {
        tracing::warn!("{mistake}");
    }
}
