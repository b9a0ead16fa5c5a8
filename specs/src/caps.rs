//! The capabilities that a provider can claim.

use crate::reader::Value;

/// Something a provider can do, and a program can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Capability {
    /// The name in specs and on the command line.
    pub name: &'static str,
    /// What it means.
    pub doc: &'static str,
    /// Whether the engine supplies it on any link.
    pub emulated: bool,
}

impl Capability {
    const fn native(name: &'static str, doc: &'static str) -> Self {
        Self {
            name,
            doc,
            emulated: false,
        }
    }

    const fn emulated(name: &'static str, doc: &'static str) -> Self {
        Self {
            name,
            doc,
            emulated: true,
        }
    }
}

/// Every capability. The constants of `Caps` and the marker traits are generated from this list.
pub const CAPABILITIES: &[Capability] = &[
    Capability::emulated("msg", "Untagged messages."),
    Capability::emulated("tagged", "Messages matched by tag and ignore mask."),
    Capability::emulated("directed_recv", "Receives that name their source."),
    Capability::emulated("rma", "One-sided reads and writes of a peer's memory."),
    Capability::emulated("atomic", "Atomic operations on a peer's memory."),
    Capability::native("local_comm", "Reaches peers on this host."),
    Capability::native("remote_comm", "Reaches peers on other hosts."),
    Capability::native("wait_fd", "A file descriptor to sleep on."),
    Capability::native("kernel_bypass", "No system call on the data path."),
    Capability::native(
        "hmem",
        "Buffers in GPU memory, which the engine supplies where there is a GPU.",
    ),
];

/// Reads a list of capability names.
pub(crate) fn read_list(list: Value) -> Option<Vec<Capability>> {
    let known: Vec<_> = CAPABILITIES.iter().map(|cap| (cap.name, *cap)).collect();
    let mut caps = Vec::new();
    for item in list.list()? {
        match item.choice("capability", &known) {
            Some(cap) if caps.contains(&cap) => {
                item.error(format!("capability `{}` is listed twice", cap.name));
            }
            cap => caps.extend(cap),
        }
    }
    Some(caps)
}
