//! What a host has: its ports, where the caller runs, and its environment.

mod cray;
mod details;
mod interfaces;
mod netdev;
mod numa;
mod port;
mod ranks;
mod rdma;
mod sysfs;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use tautline_transport::Fabric;

use self::numa::Numa;
pub use self::port::{Backing, Details, Port};
use self::sysfs::Dir;
pub use self::sysfs::Hardware;
use super::{InputError, environment};

/// Everything that selection knows of a host. Taking it loads no library and opens no device. Only a
/// request that names `hmem` has it start the GPU's driver.
#[derive(Clone)]
pub struct Inventory {
    ports: Vec<Port>,
    memory: Port,
    numa: Numa,
    sys: Dir,
    variables: BTreeMap<String, String>,
    live: bool,
    /// What to assume, in place of asking the driver.
    has_gpu: Option<bool>,
}

impl Inventory {
    /// This host, as the calling thread sees it. Without a readable `/sys` it still has memory
    /// and the network interfaces.
    pub fn host() -> Self {
        Self::live(&Dir("/sys".into()))
    }

    /// Another host, from a copy of its `/sys` in `root/sys`. Every interface is taken to have
    /// an address.
    ///
    /// # Errors
    ///
    /// If `root/sys` cannot be read.
    pub fn from_sysroot(root: impl AsRef<Path>) -> Result<Self, InputError> {
        let sys = Dir(root.as_ref().join("sys"));
        if let Err(error) = sys.0.read_dir() {
            return Err(InputError::new(format!(
                "cannot read {}: {error}; a sysroot is a directory with a copy of a host's sys in it",
                sys.0.display()
            )));
        }
        Ok(Self::new(&sys, netdev::read(&sys), false))
    }

    fn live(sys: &Dir) -> Self {
        Self::new(sys, netdev::read_live(sys), true)
    }

    fn new(sys: &Dir, netdevs: Vec<Port>, live: bool) -> Self {
        let mut ports = netdevs;
        ports.extend(cray::read(sys).into_iter().chain(rdma::read(sys)));
        ports.sort_by(|a, b| (a.fabric, a.name_order()).cmp(&(b.fabric, b.name_order())));
        Self {
            ports,
            memory: Port::new(&tautline_transport::Device::memory().name, Fabric::Memory),
            numa: Numa::read(sys),
            sys: sys.clone(),
            variables: environment::variables(),
            has_gpu: None,
            live,
        }
    }

    /// The numbers of the host's NUMA nodes, in order.
    pub fn numa_nodes(&self) -> Vec<u32> {
        let mut nodes = self.numa.nodes();
        // A copy of sysfs may have the devices and not the list.
        nodes.extend(self.ports.iter().filter_map(|port| port.hardware.numa_node));
        nodes.into_iter().collect()
    }

    /// Judges for a caller on this NUMA node, not on those of the CPUs that it may run on.
    #[must_use]
    pub fn on_numa_node(mut self, node: u32) -> Self {
        self.numa.place_caller(&[node]);
        self
    }

    /// Judges what providers need of the environment by these variables, not by the process's.
    #[must_use]
    pub fn with_variables<'a>(mut self, set: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        self.variables = environment::non_empty(set);
        self
    }

    /// Judges as if a GPU and its driver were there, or were not.
    #[must_use]
    pub fn with_gpu(mut self, has_gpu: bool) -> Self {
        self.has_gpu = Some(has_gpu);
        self
    }

    /// Whether the engine can work on GPU memory here, or why not.
    pub(super) fn gpu(&self) -> Result<(), String> {
        match self.has_gpu {
            Some(true) => Ok(()),
            Some(false) => Err("there is no GPU".into()),
            None if !self.live => Err("a copy of sysfs shows no GPU".into()),
            #[cfg(feature = "cuda")]
            None => tautline_cuda::Device::count()
                .map(drop)
                .map_err(|why| why.to_string()),
            #[cfg(not(feature = "cuda"))]
            None => Err("this build lacks the Cargo feature `cuda`".into()),
        }
    }

    /// Every port and network interface, usable or not, by fabric and name.
    pub fn ports(&self) -> &[Port] {
        &self.ports
    }

    /// The network interfaces on a port, usable ones first.
    pub fn netdevs_of(&self, port: &Port) -> Vec<&Port> {
        let interface = |name: &String| {
            let mut ports = self.ports.iter();
            ports.find(|other| other.fabric.is_netdev() && other.name == *name)
        };
        let mut netdevs: Vec<_> = port.netdevs.iter().filter_map(interface).collect();
        netdevs.sort_by_key(|netdev| netdev.fault.is_some());
        netdevs
    }

    pub(super) fn memory(&self) -> &Port {
        &self.memory
    }

    pub(super) fn distance(&self, port: &Port) -> u32 {
        self.numa.distance(port.hardware.numa_node)
    }

    /// Puts the port that this rank should take first, among some of equal merit.
    pub(super) fn spread(&self, equals: &mut [&Port]) {
        ranks::spread(equals, &self.sys, &self.variables);
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    pub(super) fn knows_addresses(&self) -> bool {
        self.live
    }
}

impl fmt::Debug for Inventory {
    // The variables may hold secrets.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inventory")
            .field("ports", &self.ports)
            .field("numa", &self.numa)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::select::{PROVIDERS, Request, select};

    #[test]
    fn a_host_without_sys_still_gets_shm_and_tcp() {
        let inventory = Inventory::live(&Dir("/nonexistent".into()));
        let report = select(PROVIDERS, &|_| true, &Request::new(), &inventory);
        assert_eq!(report.local().unwrap().spec.name, "shm");
        assert_eq!(report.remote().unwrap().spec.name, "tcp");
        assert!(!report.remote().unwrap().device.addresses.is_empty());
    }

    #[test]
    fn interfaces_of_another_network_namespace_are_not_used() {
        let sys = tempfile::tempdir().unwrap();
        for name in ["lo", "elsewhere0"] {
            let dir = sys.path().join("class/net").join(name);
            std::fs::create_dir_all(dir.join("device")).unwrap();
            std::fs::write(dir.join("ifindex"), "999999").unwrap();
            std::fs::write(dir.join("mtu"), "1234").unwrap();
        }
        let inventory = Inventory::live(&Dir(sys.path().into()));
        assert!(inventory.ports_named("elsewhere0").is_err());
        let loopback = inventory.ports_named("lo").unwrap()[0];
        assert_eq!(
            (loopback.backing, &loopback.fault),
            (Backing::Loopback, &None)
        );
        assert_eq!(loopback.details(), Details::default());
    }
}
