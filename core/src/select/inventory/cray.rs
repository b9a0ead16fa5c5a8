//! Slingshot and Aries NICs, which are not RDMA-subsystem devices.

use std::collections::BTreeMap;

use tautline_transport::Fabric;

use super::port::{Details, Port};
use super::sysfs::{Dir, Hardware};

pub(super) fn read(sys: &Dir) -> Vec<Port> {
    // The core driver and the user-access driver each have a class, with the same names in both.
    let mut cassini = BTreeMap::new();
    for class in ["class/cxi", "class/cxi_user"] {
        cassini.extend(sys.join(class).children());
    }
    let mut ports: Vec<_> = cassini
        .into_iter()
        .map(|(name, dir)| slingshot(&name, dir))
        .collect();
    for (name, dir) in sys.join("class/gni").children() {
        if name.starts_with("kgni") {
            ports.push(Port {
                hardware: Hardware::read(&dir),
                ..Port::new(&name, Fabric::Aries)
            });
        }
    }
    ports
}

fn slingshot(name: &str, dir: Dir) -> Port {
    let properties = dir.join("device/properties");
    let down = properties.number("link") == Some(0);
    let fault = if down {
        Some("is down".into())
    } else if properties.number("pct_eq") == Some(0) {
        Some(format!("has no retry handler (start cxi_rh@{name})"))
    } else {
        None
    };
    Port {
        hardware: Hardware::read(&dir),
        state: if down { "down" } else { "up" }.into(),
        fault,
        rate_mbps: properties.number("speed").filter(|&mbps| mbps > 0),
        netdevs: dir.join("device/net").names(),
        dir: Some(dir),
        ..Port::new(name, Fabric::Slingshot)
    }
}

pub(super) fn details(dir: &Dir) -> Details {
    let properties = dir.join("device/properties");
    let mut details = Details::new([("nid", properties.text("nid"))]);
    details.mtu = properties.number("hpc_mtu");
    // There are over a thousand, and each is a read from the NIC.
    details.read_counters(&dir.join("device/telemetry"), |name| {
        name.starts_with("hni_sts_") || name.ends_with("_timeouts")
    });
    details
}
