//! `tautline devices`: each port's state, addresses and counters.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use tautline::select::{Backing, Details, Inventory, Port};

use crate::output::{Output, columns};
use crate::selection::HostArgs;

#[derive(Args)]
pub struct DevicesArgs {
    /// Show only this NIC: an RDMA name, a netdev name, a PCI address, an IP address or a subnet
    #[arg(short, long)]
    device: Option<String>,

    /// Show the counters that are zero too
    #[arg(long)]
    all_counters: bool,

    #[command(flatten)]
    host: HostArgs,
}

struct Described<'a> {
    port: &'a Port,
    details: Details,
    /// The MTU of an RDMA port's network interface, which is not the port's own.
    netdev_mtu: Option<u32>,
}

pub fn run(args: &DevicesArgs, out: Output) -> Result<()> {
    let inventory = args.host.inventory()?;
    let ports = inventory.ports_named(args.device.as_deref().unwrap_or_default())?;
    let ports: Vec<_> = ports
        .into_iter()
        .map(|port| Described::read(port, &inventory))
        .collect();
    let blocks: Vec<_> = ports
        .iter()
        .map(|port| port.to_text(args.all_counters))
        .collect();
    let text = match blocks[..] {
        [] => "no devices".into(),
        _ => blocks.join("\n\n"),
    };
    let ports: Vec<_> = ports.iter().map(Described::to_json).collect();
    out.result(&json!({ "devices": ports }), text)
}

impl<'a> Described<'a> {
    fn read(port: &'a Port, inventory: &Inventory) -> Self {
        let netdevs = inventory.netdevs_of(port);
        let netdev = netdevs.first().filter(|_| !port.fabric.is_netdev());
        Self {
            port,
            details: port.details(),
            netdev_mtu: netdev.and_then(|netdev| netdev.details().mtu),
        }
    }

    fn to_json(&self) -> Value {
        let Self { port, details, .. } = self;
        let mut value = json!({
            "name": port.name,
            "port": port.number,
            "fabric": port.fabric.to_string(),
            "virtual": port.backing != Backing::Hardware,
            "state": port.state,
            "fault": port.fault,
            "rate_mbps": port.rate_mbps,
            "mtu": details.mtu,
            "netdev_mtu": self.netdev_mtu,
            "numa_node": port.hardware.numa_node,
            "pci_id": port.hardware.pci_id,
            "bus_address": port.hardware.bus_address,
            "driver": port.hardware.driver,
            "netdevs": port.netdevs,
            "addresses": port.addresses,
            "counters": details.counters,
        });
        for (name, text) in &details.attributes {
            value[name] = text.as_str().into();
        }
        value
    }

    fn to_text(&self, all_counters: bool) -> String {
        let Self { port, details, .. } = self;
        let number = |number: Option<u32>| number.map(|number| number.to_string());
        let list = |items: Vec<String>| (!items.is_empty()).then(|| items.join(", "));
        let rate = |mbps| format!("{} Gb/s", mbps as f64 / 1000.0);
        let facts = [
            ("state", Some(port.state.clone())),
            ("fault", port.fault.clone()),
            ("rate", port.rate_mbps.map(rate)),
            ("mtu", number(details.mtu)),
            ("netdev_mtu", number(self.netdev_mtu)),
            ("numa_node", number(port.hardware.numa_node)),
            (
                "netdevs",
                list(port.netdevs.clone()).filter(|_| !port.fabric.is_netdev()),
            ),
            (
                "addresses",
                list(port.addresses.iter().map(ToString::to_string).collect()),
            ),
            ("pci_id", port.hardware.pci_id.clone()),
            ("bus_address", port.hardware.bus_address.clone()),
            ("driver", port.hardware.driver.clone()),
        ];
        let facts = facts
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)));
        let counters = (details.counters.iter())
            .filter(|&(_, &count)| all_counters || count > 0)
            .map(|(name, count)| (name.as_str(), count.to_string()));
        let rows = facts
            .chain(details.attributes.iter().cloned())
            .chain(counters);
        let rows = columns(rows.map(|(name, value)| [format!("  {name}"), value]));
        let kind = match port.backing {
            Backing::Software | Backing::Bridge => ", virtual",
            Backing::Hardware | Backing::Loopback => "",
        };
        format!("{port} ({}{kind})\n{rows}", port.fabric)
    }
}
