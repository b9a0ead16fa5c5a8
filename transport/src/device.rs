//! What a provider opens on.

use std::fmt;
use std::net::IpAddr;

/// One port of one device, as selection hands it to a provider.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    /// The kernel's name for it, such as `mlx5_0`, `cxi0` or `eth0`.
    pub name: String,
    /// The port, on an RDMA device.
    pub port: Option<u8>,
    /// The network interface on the same port.
    pub netdev: Option<String>,
    /// That interface's addresses, best first. If the user named an address or a subnet, only
    /// the address that matched.
    pub addresses: Vec<IpAddr>,
    /// The NUMA node that the device is attached to.
    pub numa_node: Option<u32>,
    /// The link's rate in Mb/s.
    pub rate_mbps: Option<u64>,
    /// The other devices that the provider may use beside this one, best first.
    pub others: Vec<Device>,
    /// Whether the user left the choice of devices open, so that sockets may use any address that the
    /// host has or comes to have.
    pub is_unconfined: bool,
}

impl Device {
    /// Which of this device and the others has an address.
    pub fn holding(&self, ip: IpAddr) -> Option<&Device> {
        self.with_others()
            .find(|device| device.addresses.contains(&ip))
    }

    /// The addresses to tell peers: each device's best, then the rest. Loopback comes only alone.
    pub fn offered_addresses(&self) -> Vec<IpAddr> {
        let external = |device: &Device| {
            Vec::from_iter(
                device
                    .addresses
                    .iter()
                    .copied()
                    .filter(|ip| !ip.is_loopback())
                    .enumerate(),
            )
        };
        let mut all = Vec::from_iter(self.with_others().flat_map(external));
        all.sort_by_key(|&(place, _)| place);
        match all.is_empty() {
            true => Vec::from_iter(self.addresses.first().copied()),
            false => all.into_iter().map(|(_, ip)| ip).collect(),
        }
    }

    /// This device, and then the others.
    pub fn with_others(&self) -> impl Iterator<Item = &Device> {
        std::iter::once(self).chain(&self.others)
    }
    /// The device of a provider that needs none, such as `shm`.
    pub fn memory() -> Self {
        Self {
            name: "memory".into(),
            ..Self::default()
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.port.map_or(Ok(()), |port| write!(f, " port {port}"))
    }
}
