//! The devices under `/sys/class/infiniband`.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use rustix::fs::{Access, access};

use tautline_transport::Fabric;

use super::port::{Backing, Details, Port};
use super::sysfs::{Dir, Hardware};

/// Fabrics that the link layer does not tell apart: their PCI id prefixes and kernel drivers.
const KNOWN_HARDWARE: [(Fabric, &[&str], &[&str]); 4] = [
    (
        Fabric::OmniPath,
        &["8086:24f0", "8086:24f1", "434e:"],
        &["hfi1", "hfi2"],
    ),
    (Fabric::Efa, &["1d0f:efa"], &["efa"]),
    (Fabric::TrueScale, &["1077:7220", "1077:7322"], &["ib_qib"]),
    (Fabric::Usnic, &["1137:"], &["usnic_verbs"]),
];

pub(super) fn read(sys: &Dir) -> Vec<Port> {
    let (mut ports, absent) = (Vec::new(), without_device_node(sys));
    for (name, device) in sys.join("class/infiniband").children() {
        let hardware = Hardware::read(&device);
        // Soft-RoCE and soft iWARP name the interface that they run on.
        let parent = device.text("parent");
        let in_software = parent.is_some() || !device.has("device");
        for (number, dir) in device.join("ports").children() {
            let Ok(number) = number.parse() else { continue };
            let fabric = fabric(&hardware, &device, &dir);
            let state = dir.label("state").unwrap_or("unknown".into());
            let state = state.to_lowercase();
            ports.push(Port {
                number: Some(number),
                backing: if in_software {
                    Backing::Software
                } else {
                    Backing::Hardware
                },
                hardware: hardware.clone(),
                fault: fault(fabric, &state, &dir).or_else(|| absent.get(&name).cloned()),
                state,
                rate_mbps: dir.text("rate").and_then(|rate| parse_rate(&rate)),
                netdevs: netdevs(&device, &dir, number, parent.clone()),
                dir: Some(device.clone()),
                ..Port::new(&name, fabric)
            });
        }
    }
    ports
}

/// The devices that a container was not given, each with its fault. If it has none at all, opening one
/// says why.
fn without_device_node(sys: &Dir) -> BTreeMap<String, String> {
    let (nodes, mut absent, mut has_any) = (
        sys.0.with_file_name("dev").join("infiniband"),
        BTreeMap::new(),
        false,
    );
    for (name, dir) in sys.join("class/infiniband_verbs").children() {
        match (
            access(nodes.join(&name), Access::READ_OK | Access::WRITE_OK),
            dir.text("ibdev"),
        ) {
            (Ok(()), _) => has_any = true,
            (Err(_), device) => absent.extend(
                device.map(|device| (device, format!("has no usable /dev/infiniband/{name}"))),
            ),
        }
    }
    absent.retain(|_, _| has_any);
    absent
}

/// The entries of another namespace's interfaces are unreadable, or read as zeros.
fn lacks_gids(port: &Dir) -> bool {
    let gids = port.join("gids");
    let is_assigned = |index: &String| {
        gids.number(index)
            .is_some_and(|gid: Ipv6Addr| !gid.is_unspecified())
    };
    let indexes = gids.names();
    !indexes.is_empty() && !indexes.iter().any(is_assigned)
}

fn fabric(hardware: &Hardware, device: &Dir, port: &Dir) -> Fabric {
    let id = hardware.pci_id.as_deref().unwrap_or_default();
    for (fabric, ids, drivers) in KNOWN_HARDWARE {
        if ids.iter().any(|prefix| id.starts_with(prefix)) || drivers.iter().any(|d| hardware.is(d))
        {
            return fabric;
        }
    }
    if device.label("node_type").as_deref() == Some("RNIC") {
        Fabric::Iwarp
    } else if port.text("link_layer").as_deref() == Some("Ethernet") {
        Fabric::Roce
    } else {
        Fabric::Infiniband
    }
}

fn fault(fabric: Fabric, state: &str, port: &Dir) -> Option<String> {
    let managed = matches!(
        fabric,
        Fabric::Infiniband | Fabric::OmniPath | Fabric::TrueScale
    );
    let ask_manager = "is a subnet manager running?";
    match state {
        "active" | "active_defer" if managed && port.hex("lid") == Some(0) => {
            Some(format!("has no LID ({ask_manager})"))
        }
        "active" | "active_defer" if fabric == Fabric::Roce && lacks_gids(port) => {
            Some("has no GID in this network namespace".into())
        }
        "active" | "active_defer" => None,
        "init" | "armed" => Some(format!("is in state {state}, not active ({ask_manager})")),
        _ => Some(match port.label("phys_state") {
            Some(physical) => format!("is {state} (physical state {physical})"),
            None => format!("is {state}"),
        }),
    }
}

/// Parses `2.5 Gb/sec (1X SDR)` into Mb/s.
fn parse_rate(rate: &str) -> Option<u64> {
    let gbps: f64 = rate.split_whitespace().next()?.parse().ok()?;
    Some((gbps * 1000.0) as u64).filter(|&mbps| mbps > 0)
}

fn netdevs(device: &Dir, port: &Dir, number: u8, parent: Option<String>) -> Vec<String> {
    // RoCE fills its GID table from the front, with entries for bonds and VLANs too. Reading all
    // 256 entries of every port would cost milliseconds.
    let by_gid = (0..).map_while(|index| port.text(&format!("gid_attrs/ndevs/{index}")));
    let one_port = device.join("ports").names().len() == 1;
    let on_function = device.join("device/net");
    let on_this_port = on_function.names().into_iter().filter(|name| {
        one_port || on_function.join(name).number("dev_port") == number.checked_sub(1)
    });
    let mut names = Vec::new();
    for name in by_gid.chain(on_this_port).chain(parent) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

pub(super) fn details(device: &Dir, number: u8) -> Details {
    let port = device.join(format!("ports/{number}"));
    let lid = |file| Some(port.hex(file).filter(|&lid| lid != 0)?.to_string());
    let gid = port.text("gids/0");
    let assigned = |gid: &String| gid.parse() != Ok(Ipv6Addr::UNSPECIFIED);
    let mut details = Details::new([
        ("physical_state", port.label("phys_state")),
        ("link", port.text("rate")),
        ("lid", lid("lid")),
        ("sm_lid", lid("sm_lid")),
        ("gid", gid.filter(assigned)),
        ("node_guid", device.text("node_guid")),
        ("firmware", device.text("fw_ver")),
        ("board", device.text("board_id")),
        ("free_contexts", device.text("nfreectxts")),
    ]);
    details.mtu = port.number("vl2mtu/0");
    details.read_counters(&port.join("counters"), |_| true);
    details.read_counters(&port.join("hw_counters"), |name| name != "lifespan");
    details
}
