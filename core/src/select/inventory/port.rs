//! One port of one device.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use tautline_transport::{Device, Fabric};

use super::sysfs::{Dir, Hardware};

/// What stands behind a port, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Backing {
    /// A NIC, perhaps through a bond, a VLAN or a bridge.
    Hardware,
    /// Software: a veth, a tunnel or Soft-RoCE.
    Software,
    /// A bridge with no NIC under it, such as `docker0`.
    Bridge,
    /// The loopback interface.
    Loopback,
}

/// One port of an RDMA or fabric device, or one network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The kernel's name for the device.
    pub name: String,
    /// The port number, on an RDMA device.
    pub number: Option<u8>,
    /// The network that it is attached to.
    pub fabric: Fabric,
    /// Whether it is real.
    pub backing: Backing,
    /// What the device is.
    pub hardware: Hardware,
    /// The kernel's word for its state, in lower case: `active`, `up`, `down`, `init`...
    pub state: String,
    /// Why it cannot carry traffic, worded to follow its name.
    pub fault: Option<String>,
    /// The link's rate in Mb/s.
    pub rate_mbps: Option<u64>,
    /// The network interfaces on this port; an interface lists itself.
    pub netdevs: Vec<String>,
    /// An interface's IP addresses, best first. A sysroot shows none.
    pub addresses: Vec<IpAddr>,
    /// Whether the default route leads through this interface.
    pub default_route: bool,
    pub(super) dir: Option<Dir>,
    /// A live interface's number.
    pub(super) index: Option<u32>,
}

/// What selection does not need of a port, and so reads only on request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    /// Named values such as `lid`, `gid`, `mac` and `firmware`.
    pub attributes: Vec<(&'static str, String)>,
    /// The MTU in bytes. sysfs has none for an InfiniBand or EFA port.
    pub mtu: Option<u32>,
    /// Traffic and error counters, under the kernel's names.
    pub counters: BTreeMap<String, u64>,
}

impl Port {
    pub(super) fn new(name: &str, fabric: Fabric) -> Self {
        Self {
            name: name.to_owned(),
            number: None,
            fabric,
            backing: Backing::Hardware,
            hardware: Hardware::default(),
            state: "up".into(),
            fault: None,
            rate_mbps: None,
            netdevs: Vec::new(),
            addresses: Vec::new(),
            default_route: false,
            dir: None,
            index: None,
        }
    }

    /// Its directory, unless `/sys` shows another namespace's interface of the same name.
    pub(super) fn own_dir(&self) -> Option<&Dir> {
        let is_own = |dir: &&Dir| self.index.is_none() || dir.number("ifindex") == self.index;
        self.dir.as_ref().filter(is_own)
    }

    /// Whether it is what a provider was given as `device`.
    pub(in crate::select) fn is(&self, device: &Device) -> bool {
        self.name == device.name && self.number == device.port
    }

    /// A host that routes for itself has its address on `lo`.
    pub(in crate::select) fn has_only_loopback_addresses(&self) -> bool {
        self.fabric == Fabric::Loopback && self.addresses.iter().all(IpAddr::is_loopback)
    }

    /// Orders `eth2` before `eth10`.
    pub(in crate::select) fn name_order(&self) -> impl Ord + '_ {
        let stem = self.name.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem, self.name.len(), &self.name, self.number)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.number.map_or(Ok(()), |n| write!(f, " port {n}"))
    }
}

impl Details {
    pub(super) fn new<const N: usize>(attributes: [(&'static str, Option<String>); N]) -> Self {
        let known = |(name, value): (_, Option<_>)| Some((name, value?));
        Self {
            attributes: attributes.into_iter().filter_map(known).collect(),
            ..Self::default()
        }
    }

    pub(super) fn read_counters(&mut self, dir: &Dir, wanted: impl Fn(&str) -> bool) {
        for name in dir.names().into_iter().filter(|name| wanted(name)) {
            // Slingshot appends the time of the reading: `value@seconds`.
            let value = dir.text(&name);
            if let Some(Ok(value)) = value.and_then(|v| v.split('@').next().map(str::parse)) {
                self.counters.insert(name, value);
            }
        }
    }
}
