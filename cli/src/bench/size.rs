//! Message sizes, as people write them.

use std::fs;

use crate::exit::Usage;

const UNITS: [(&str, usize); 3] = [("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];

/// Reads `4096`, `4K`, `4KB` or `4 KiB`. As in other network benchmarks, units are powers of 1024.
pub fn parse(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_uppercase();
    let digits = text.find(|c: char| !c.is_ascii_digit());
    let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
    let scale = match unit.trim_start() {
        "" | "B" => Some(1),
        unit => UNITS.into_iter().find_map(|(letter, scale)| {
            matches!(unit.strip_prefix(letter)?, "" | "B" | "IB").then_some(scale)
        }),
    };
    let scale = scale.filter(|_| !number.is_empty());
    let scale = scale.ok_or("expected a whole number of bytes, such as 8, 64K or 1MiB")?;
    let size = number.parse::<usize>().ok();
    size.and_then(|size| size.checked_mul(scale))
        .ok_or("no host has that much memory")
}

pub fn show(size: usize) -> String {
    let exact = |(_, scale): &(_, usize)| size > 0 && size.is_multiple_of(*scale);
    match UNITS.into_iter().find(exact) {
        Some((letter, scale)) => format!("{} {letter}iB", size / scale),
        None => format!("{size} B"),
    }
}

/// Refuses a size whose buffers the kernel would grant, and then kill some process for.
pub fn must_fit(size: usize, buffers: usize) -> Result<(), Usage> {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let field = |line: &str| parse(line.strip_prefix("MemAvailable:")?).ok();
    let group = fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    let limits = [meminfo.lines().find_map(field), parse(&group).ok()];
    match limits.into_iter().flatten().min() {
        Some(memory) if size > memory / buffers => Err(Usage(format!(
            "{buffers} buffers of {} do not fit the {} MiB of memory that is available; \
             use a smaller --size",
            show(size),
            memory >> 20
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_sizes_as_typed() {
        for text in ["65536", "64K", "64k", " 64 KiB ", "64kb", "65536B"] {
            assert_eq!(parse(text), Ok(64 << 10), "{text}");
        }
        for size in [0, 1, 1025, 3 << 20, 5 << 30] {
            assert_eq!(parse(&show(size)), Ok(size));
        }
        for text in ["", "K", "-1", "1.5M", "8 bits", "1Ki", "99999999999999G"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
