//! What this processor is quick at, where that decides how bytes should move.

use std::sync::LazyLock;

#[derive(Default)]
pub(super) struct Processor {
    /// Whether the string instruction writes a few KiB faster than vector moves do.
    pub has_quick_strings: bool,
    /// Whether reading a line that another core has written takes it whole, so that a write is free.
    pub takes_written_lines: bool,
}

pub(super) static PROCESSOR: LazyLock<Processor> = LazyLock::new(identify);

#[cfg(target_arch = "x86_64")]
fn identify() -> Processor {
    use std::arch::x86_64::__cpuid;

    let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
    let signature = __cpuid(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    Processor {
        has_quick_strings: is_x86_feature_detected!("ermsb") && (!is_amd || family >= 26),
        takes_written_lines: is_amd,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn identify() -> Processor {
    Processor::default()
}
