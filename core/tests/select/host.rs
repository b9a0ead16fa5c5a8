//! Made-up hosts: sysfs trees with the links and attribute formats of real ones.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// PCI id, kernel driver and link layer.
#[derive(Clone, Copy)]
pub struct Model(pub &'static str, pub &'static str, pub &'static str);

pub const OMNI_PATH: Model = Model("8086:24f0", "hfi1", "InfiniBand");
pub const INFINIBAND: Model = Model("15b3:101b", "mlx5_core", "InfiniBand");
pub const ROCE: Model = Model("15b3:101d", "mlx5_core", "Ethernet");
pub const EFA: Model = Model("1d0f:efa1", "efa", "Unknown");

pub struct Host(TempDir);

impl Host {
    /// A host with loopback alone.
    pub fn bare() -> Self {
        let host = Self(TempDir::new().unwrap());
        host.virtual_netdev("lo");
        host.set("class/net/lo/type", "772");
        host.set("class/net/lo/operstate", "unknown");
        host
    }

    /// A host with loopback and the NIC `eth0`.
    pub fn ethernet() -> Self {
        let host = Self::bare();
        host.nic("eth0");
        host
    }

    /// An Ethernet host with one RDMA device too.
    pub fn with(name: &str, model: Model) -> Self {
        let host = Self::ethernet();
        host.rdma(name, model);
        host
    }

    pub fn slingshot() -> Self {
        let host = Self::ethernet();
        let function = host.function("17db:0501", "cxi_ss1");
        host.class_device(&function, "cxi_user", "cxi0");
        host.netdev_on("class/cxi_user/cxi0/device", "hsn0");
        for (name, value) in [
            ("link", "1"),
            ("speed", "200000"),
            ("nid", "0x2a"),
            ("pct_eq", "1"),
        ] {
            host.set(
                &format!("class/cxi_user/cxi0/device/properties/{name}"),
                value,
            );
        }
        host
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root().join("sys").join(path)
    }

    /// Writes an attribute under `sys`.
    pub fn set(&self, path: &str, value: &str) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{value}\n")).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        let (path, target) = (self.path(path), self.path(target));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::create_dir_all(&target).unwrap();
        symlink(target, path).unwrap();
    }

    pub fn nic(&self, name: &str) {
        self.netdev_on(&self.function("8086:1572", "i40e"), name);
    }

    pub fn netdev_on(&self, function: &str, name: &str) {
        self.class_device(function, "net", name);
        self.netdev_attributes(name);
    }

    pub fn virtual_netdev(&self, name: &str) {
        self.link(
            &format!("class/net/{name}"),
            &format!("devices/virtual/net/{name}"),
        );
        self.netdev_attributes(name);
    }

    /// An RDMA device with one active port.
    pub fn rdma(&self, name: &str, Model(id, driver, link_layer): Model) {
        self.class_device(&self.function(id, driver), "infiniband", name);
        self.port(name, 1, link_layer);
    }

    pub fn port(&self, name: &str, number: u8, link_layer: &str) {
        let lid = if link_layer == "InfiniBand" {
            "0x7"
        } else {
            "0x0"
        };
        for (attribute, value) in [
            ("state", "4: ACTIVE"),
            ("phys_state", "5: LinkUp"),
            ("link_layer", link_layer),
            ("rate", "100 Gb/sec (4X EDR)"),
            ("lid", lid),
            ("gids/0", "fe80:0000:0000:0000:0011:7501:0109:6a3c"),
            ("counters/port_xmit_data", "1234"),
        ] {
            self.set(
                &format!("class/infiniband/{name}/ports/{number}/{attribute}"),
                value,
            );
        }
    }

    pub fn unplug(&self, name: &str) {
        self.set(&format!("class/infiniband/{name}/ports/1/state"), "1: DOWN");
        self.set(
            &format!("class/infiniband/{name}/ports/1/phys_state"),
            "2: Polling",
        );
    }

    fn function(&self, id: &str, driver: &str) -> String {
        let slot = fs::read_dir(self.path("devices/pci0000:00")).map_or(0, Iterator::count);
        let address = format!("0000:{slot:02x}:00.0");
        let function = format!("devices/pci0000:00/{address}");
        let (vendor, device) = id.split_once(':').unwrap();
        self.set(&format!("{function}/vendor"), &format!("0x{vendor}"));
        self.set(&format!("{function}/device"), &format!("0x{device}"));
        self.set(&format!("{function}/numa_node"), "0");
        self.set(
            &format!("{function}/uevent"),
            &format!("PCI_SLOT_NAME={address}"),
        );
        self.link(
            &format!("{function}/driver"),
            &format!("bus/pci/drivers/{driver}"),
        );
        function
    }

    fn class_device(&self, function: &str, class: &str, name: &str) {
        self.link(
            &format!("class/{class}/{name}"),
            &format!("{function}/{class}/{name}"),
        );
        self.link(&format!("class/{class}/{name}/device"), function);
    }

    fn netdev_attributes(&self, name: &str) {
        for (attribute, value) in [
            ("type", "1"),
            ("operstate", "up"),
            ("mtu", "1500"),
            ("speed", "10000"),
        ] {
            self.set(&format!("class/net/{name}/{attribute}"), value);
        }
    }
}
