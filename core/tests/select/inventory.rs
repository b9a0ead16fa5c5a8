//! Reading hosts: this one, and odd or damaged trees.

use std::fs;
use std::net::Ipv4Addr;

use rustix::fs::{CWD, Mode, mkfifoat};
use tautline::select::{self, Fabric, Inventory, PROVIDERS};

use crate::host::{Host, INFINIBAND, Model, OMNI_PATH, ROCE};
use crate::*;

#[test]
fn an_address_or_a_subnet_names_a_device_of_this_host() {
    let inventory = Inventory::host();
    let choose = |device| {
        select::select(
            PROVIDERS,
            &|_| true,
            &list("tcp").device(device),
            &inventory,
        )
    };
    for name in ["127.0.0.1", "127.0.0.0/8", "127.9.9.9/8"] {
        let report = choose(name);
        let device = &report.remote().unwrap().device;
        assert_eq!(device.name, "lo");
        assert_eq!(device.addresses, [Ipv4Addr::LOCALHOST]);
    }
    assert_fails(&choose("127.1.0.0/16"), "no device has such an address");
}

#[test]
fn a_sysroot_has_no_addresses_and_must_have_a_sys() {
    let host = Host::ethernet();
    assert_fails(
        &judge(&host, any().device("127.0.0.1")),
        "a sysroot holds no addresses",
    );
    let error = Inventory::from_sysroot(host.path("class")).unwrap_err();
    assert_says(error.to_string(), "class/sys");
}

#[test]
fn modalias_identifies_a_device_that_has_nothing_else() {
    let host = Host::with("rdma0", OMNI_PATH);
    for attribute in ["vendor", "device", "driver"] {
        fs::remove_file(host.path(&format!("class/infiniband/rdma0/device/{attribute}"))).unwrap();
    }
    let modalias = "pci:v00008086d000024F0sv00008086sd00002628bc02sc08i00";
    host.set("class/infiniband/rdma0/device/modalias", modalias);
    assert_eq!(remote(&judge(&host, any())), "psm2 on rdma0 port 1");
}

#[test]
fn a_vlan_in_the_gid_table_names_its_roce_port() {
    let host = Host::with("mlx5_0", ROCE);
    host.netdev_on("class/infiniband/mlx5_0/device", "ens1");
    host.virtual_netdev("ens1.5");
    for (index, name) in ["ens1", "ens1", "ens1.5"].iter().enumerate() {
        host.set(
            &format!("class/infiniband/mlx5_0/ports/1/gid_attrs/ndevs/{index}"),
            name,
        );
    }
    let report = judge(&host, any().device("ens1.5"));
    assert_eq!(remote(&report), "verbs on mlx5_0 port 1");
    assert_eq!(
        report.remote().unwrap().device.netdev.as_deref(),
        Some("ens1.5")
    );
}

#[test]
fn iwarp_and_aries_are_told_from_the_rest() {
    let host = Host::with("cxgb4_0", Model("1425:6408", "cxgb4", "Ethernet"));
    host.set("class/infiniband/cxgb4_0/node_type", "4: RNIC");
    assert_eq!(inventory(&host).ports()[0].fabric, Fabric::Iwarp);
    assert_eq!(roles(&judge(&host, any()))[1], "tcp");
    host.set("class/gni/kgni0/dev", "240:0");
    assert_eq!(remote(&judge(&host, any())), "gni on kgni0");
}

#[test]
fn a_damaged_tree_costs_only_the_damaged_attributes() {
    let host = Host::with("mlx5_0", INFINIBAND);
    let port = "class/infiniband/mlx5_0/ports/1";
    host.set(&format!("{port}/state"), "\u{feff}4: ACTIVE\r");
    host.set(&format!("{port}/rate"), &"9".repeat(100_000));
    fs::write(host.path(&format!("{port}/lid")), [0xff, 0xfe]).unwrap();
    mkfifoat(CWD, host.path(&format!("{port}/sm_lid")), Mode::RWXU).unwrap();
    host.set("class/infiniband/mlx5_0/ports/999/state", "4: ACTIVE");
    host.set("class/net/bonding_masters", "");
    host.virtual_netdev("loop");
    host.link("class/net/eth0/upper_loop", "class/net/loop");
    host.link("class/net/loop/upper_eth0", "class/net/eth0");
    host.set(
        "devices/system/node/node0/cpulist",
        "9-0,x,5000-18446744073709551615",
    );

    assert_eq!(remote(&judge(&host, any())), "verbs on mlx5_0 port 1");
    let inventory = inventory(&host);
    let names: Vec<_> = inventory.ports().iter().map(|port| &port.name).collect();
    assert_eq!(names, ["mlx5_0", "eth0", "loop", "lo"]);
    assert_eq!(
        inventory.ports()[0].details().counters["port_xmit_data"],
        1234
    );
}

/// sysfs claims a page for each attribute, and tar pads what it reads with zeros to match.
#[test]
fn a_sysroot_may_come_from_tar() {
    let host = Host::ethernet();
    let padded = format!("{:\0<4096}", "up\n");
    fs::write(host.path("class/net/eth0/operstate"), padded).unwrap();
    assert_eq!(remote(&judge(&host, any())), "tcp on eth0");
}
