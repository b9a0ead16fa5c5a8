//! Environment variables that say yes or no.

/// A yes or a no, in any of the usual spellings.
pub fn parse_switch(value: &str) -> Option<bool> {
    match value.trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "y" | "on" => Some(true),
        "0" | "false" | "no" | "n" | "off" => Some(false),
        _ => None,
    }
}

/// Whether a variable turns off what is on by default. A value that says neither is logged.
pub fn is_turned_off(name: &str) -> bool {
    let value = std::env::var(name).unwrap_or_default();
    let switch = parse_switch(&value);
    if switch.is_none() && !value.trim().is_empty() {
        tracing::warn!("ignoring {name}={value}; set it to 1 or 0");
    }
    switch == Some(false)
}
