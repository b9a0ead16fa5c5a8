//! Reads sysfs. A missing, unreadable or malformed attribute is simply unknown.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rustix::fs::{Mode, OFlags};

/// No sysfs attribute is longer than a page.
const MAX_ATTRIBUTE: u64 = 4096;

/// A directory of attributes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Dir(pub PathBuf);

impl Dir {
    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        Self(self.0.join(path))
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.join(path).symlink_metadata().is_ok()
    }

    pub fn text(&self, attribute: &str) -> Option<String> {
        // A sysroot is anybody's directory, and a FIFO in it must not block us.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
        let file = File::from(rustix::fs::open(self.0.join(attribute), flags, Mode::empty()).ok()?);
        let mut text = String::with_capacity(256);
        file.take(MAX_ATTRIBUTE).read_to_string(&mut text).ok()?;
        // tar pads each attribute with zeros to the page that sysfs claims for it.
        let text = text.trim_matches(['\u{feff}', '\0']).trim();
        (!text.is_empty()).then(|| text.to_owned())
    }

    pub fn number<T: FromStr>(&self, attribute: &str) -> Option<T> {
        self.text(attribute)?.parse().ok()
    }

    pub fn hex(&self, attribute: &str) -> Option<u32> {
        u32::from_str_radix(self.text(attribute)?.trim_start_matches("0x"), 16).ok()
    }

    /// The name in an attribute such as `4: ACTIVE`.
    pub fn label(&self, attribute: &str) -> Option<String> {
        Some(self.text(attribute)?.rsplit(':').next()?.trim().to_owned())
    }

    /// The value of one `KEY=value` line of `uevent`.
    pub fn uevent(&self, key: &str) -> Option<String> {
        self.text("uevent")?
            .lines()
            .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
    }

    /// The last component of a symbolic link's target.
    pub fn link_name(&self, link: &str) -> Option<String> {
        let target = fs::read_link(self.0.join(link)).ok()?;
        Some(target.file_name()?.to_str()?.to_owned())
    }

    /// The names in this directory, sorted.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    /// The directories in this one, by name.
    pub fn children(&self) -> impl Iterator<Item = (String, Self)> {
        self.names().into_iter().filter_map(|name| {
            let dir = self.join(&name);
            dir.0.is_dir().then_some((name, dir))
        })
    }
}

/// What a device is, whatever it is called.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    /// PCI vendor and device, such as `15b3:101b`.
    pub pci_id: Option<String>,
    /// Where it sits on the bus, such as `0000:3b:00.0`.
    pub bus_address: Option<String>,
    /// The kernel driver.
    pub driver: Option<String>,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
}

impl Hardware {
    /// Reads what the `device` link of a class directory leads to.
    pub(super) fn read(class: &Dir) -> Self {
        let device = class.join("device");
        let driver = device.link_name("driver");
        let driver = driver.or_else(|| device.uevent("DRIVER"));
        // A virtio device is a child of the PCI function that has the ids and the NUMA node.
        let function = match driver.as_deref() {
            Some("virtio_net") => device.join(".."),
            _ => device,
        };
        Self {
            pci_id: pci_id(&function),
            bus_address: function.uevent("PCI_SLOT_NAME"),
            driver,
            numa_node: function.number("numa_node"),
        }
    }

    /// Whether this is its PCI id or its driver.
    pub fn is(&self, id_or_driver: &str) -> bool {
        [&self.pci_id, &self.driver]
            .into_iter()
            .flatten()
            .any(|own| own.eq_ignore_ascii_case(id_or_driver))
    }
}

fn pci_id(function: &Dir) -> Option<String> {
    let from_modalias = || {
        let alias = function.text("modalias")?;
        let (vendor, rest) = alias.strip_prefix("pci:v")?.split_once('d')?;
        let hex = |digits| u32::from_str_radix(digits, 16).ok();
        hex(vendor).zip(hex(rest.get(..8)?))
    };
    let ids = function.hex("vendor").zip(function.hex("device"));
    let (vendor, device) = ids.or_else(from_modalias)?;
    Some(format!("{vendor:04x}:{device:04x}"))
}
