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
}

impl Device {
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
