//! Which of several devices a provider gets.

use std::collections::BTreeSet;

use tautline::select::{self, PROVIDERS, Verdict};

use crate::host::{Host, INFINIBAND, ROCE};
use crate::{any, assert_fails, assert_says, inventory, judge, remote};

fn with_nics(count: usize, model: crate::host::Model) -> Host {
    let host = Host::ethernet();
    (0..count).for_each(|number| host.rdma(&format!("mlx5_{number}"), model));
    host
}

fn of_rank(host: &Host, rank: usize) -> String {
    let inventory = inventory(host).with_variables([("SLURM_LOCALID", rank.to_string().as_str())]);
    select::select(PROVIDERS, &|_| true, &any(), &inventory)
        .remote()
        .unwrap()
        .device
        .name
        .clone()
}

#[test]
fn a_list_includes_and_excludes_and_may_name_what_another_host_has() {
    let host = with_nics(3, INFINIBAND);
    for (list, best, others) in [
        ("^mlx5_0", 1, 1),
        ("MLX5_2 , mlx5_1,", 1, 1),
        ("^mlx5_0,mlx5_1", 2, 0),
        ("mlx5_2,mlx5_1,^mlx5_1", 2, 0),
        ("mlx5_9,mlx5_2", 2, 0),
    ] {
        let report = judge(&host, any().device(list));
        assert_eq!(
            remote(&report),
            format!("verbs on mlx5_{best} port 1"),
            "{list}"
        );
        assert_eq!(
            report.remote().unwrap().device.others.len(),
            others,
            "{list}"
        );
        assert_eq!(
            report.warnings().len(),
            usize::from(list.contains('9')),
            "{list}"
        );
        let first = report.adapters().iter().find(|it| it.name == "mlx5_0");
        assert_eq!(first.unwrap().verdict, Verdict::Excluded);
    }
    assert_fails(&judge(&host, any().device("mlx5_8,mlx5_9")), "mlx5_8");
}

#[test]
fn ranks_spread_over_equal_nics_however_they_are_dealt() {
    let host = with_nics(4, INFINIBAND);
    for step in [1, 2] {
        let used = BTreeSet::from_iter((0..4).map(|rank| of_rank(&host, rank * step)));
        assert_eq!(used.len(), 4, "{used:?}");
    }
}

#[test]
fn a_rank_takes_the_nic_beside_its_gpu() {
    let host = Host::ethernet();
    for (nic, gpu) in [(0, "0000:81:00.0"), (1, "0000:11:00.0")] {
        let switch = format!("devices/pci0000:{nic}1/switch");
        host.link(
            &format!("class/infiniband/mlx5_{nic}/device"),
            &format!("{switch}/nic"),
        );
        host.link(
            &format!("bus/pci/drivers/nvidia/{gpu}"),
            &format!("{switch}/{gpu}"),
        );
        host.port(&format!("mlx5_{nic}"), 1, "InfiniBand");
    }
    assert_eq!(
        [0, 1].map(|rank| of_rank(&host, rank)),
        ["mlx5_1", "mlx5_0"]
    );
}

#[test]
fn a_container_gets_the_device_that_has_a_node_and_a_gid() {
    let host = with_nics(3, ROCE);
    for (number, gid) in ["fe80::1", "::", "fe80::3"].into_iter().enumerate() {
        host.set(
            &format!("class/infiniband_verbs/uverbs{number}/ibdev"),
            &format!("mlx5_{number}"),
        );
        host.set(
            &format!("class/infiniband/mlx5_{number}/ports/1/gids/0"),
            gid,
        );
    }
    host.set("../dev/infiniband/uverbs1", "");
    host.set("../dev/infiniband/uverbs2", "");
    let report = judge(&host, any());
    assert_eq!(remote(&report), "verbs on mlx5_2 port 1");
    assert_says(report.to_string(), "has no usable /dev/infiniband/uverbs0");
    assert_says(report.to_string(), "has no GID");
}

#[test]
fn a_device_that_does_not_open_gives_way_to_the_next() {
    let host = with_nics(2, INFINIBAND);
    let mut open = |choice: &select::Choice| match choice.device.name.as_str() {
        "mlx5_0" => Err("it is wedged".into()),
        _ => Ok(choice.spec.caps),
    };
    let report =
        select::settle(PROVIDERS, &|_| true, &any(), &inventory(&host), &mut open).unwrap();
    assert_eq!(remote(&report), "verbs on mlx5_1 port 1");
    assert_says(&report.warnings()[0], "mlx5_0 port 1: it is wedged");
}

#[test]
fn neither_an_unknown_speed_nor_a_management_link_beats_a_far_nic() {
    for (driver, speed, far_speed) in [("e1000e", "-1", "10000"), ("rndis_host", "1000", "1000")] {
        let host = Host::bare();
        for (name, driver, speed, node) in [
            ("eth0", driver, speed, "0"),
            ("eth1", "i40e", far_speed, "1"),
        ] {
            host.set(
                &format!("class/net/{name}/device/uevent"),
                &format!("DRIVER={driver}"),
            );
            host.set(&format!("class/net/{name}/device/numa_node"), node);
            host.set(&format!("class/net/{name}/speed"), speed);
        }
        assert_eq!(remote(&judge(&host, any())), "tcp on eth1");
    }
}
