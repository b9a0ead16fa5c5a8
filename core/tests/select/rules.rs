//! The eight rules of `docs/selection.md`.

use tautline::select::{self, Caps, PROVIDERS, Spec, Status, Verdict};

use crate::host::{EFA, Host, INFINIBAND, Model, OMNI_PATH, ROCE};
use crate::*;

#[test]
fn rule1_beta_is_used_only_when_named_or_allowed() {
    let host = Host::with("hfi1_0", OMNI_PATH);
    let report = judge(&host, any());
    assert_eq!(remote(&report), "psm2 on hfi1_0 port 1");
    assert_eq!(candidate(&report, "opx").verdict, Verdict::Beta);
    assert_eq!(report.warnings(), [""; 0]);
    assert_eq!(roles(&judge(&host, list("opx")))[1], "opx");
    assert_eq!(roles(&judge(&host, list("^psm2")))[1], "verbs");
    assert_eq!(
        roles(&judge(&host, list("^hfi1-direct").allow_beta(true)))[1],
        "psm2"
    );
    assert_eq!(
        roles(&judge(&host, list("^hfi1-direct,psm2").allow_beta(true)))[1],
        "opx"
    );
}

#[test]
fn rule1_beta_is_data() {
    let specs = table_with("hfi1-direct", |spec| spec.status = Status::Stable);
    let report = judge_with(&specs, &Host::with("hfi1_0", OMNI_PATH), any());
    assert_eq!(roles(&report)[1], "hfi1-direct");
}

#[test]
fn rule1_the_error_says_how_to_opt_in_only_if_that_would_help() {
    let request = any().require(Caps::KERNEL_BYPASS | Caps::REMOTE_COMM);
    let report = judge(&Host::ethernet(), request.clone());
    assert_fails(&report, "xdp could serve, but is beta");
    assert_fails(&report, "--allow-beta");
    assert!(
        !judge(&Host::bare(), request)
            .failure()
            .unwrap()
            .contains("beta")
    );
}

#[test]
fn rule1_compiling_in_a_provider_never_changes_a_choice_that_outranks_it() {
    let host = Host::slingshot();
    host.rdma("hfi1_0", OMNI_PATH);
    host.rdma("mlx5_0", INFINIBAND);
    let inventory = inventory(&host);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let built: Vec<_> = PROVIDERS.iter().filter(|_| random.bool()).collect();
        let choose = |extra: Option<&Spec>| {
            let compiled = |spec: &Spec| built.contains(&spec) || extra == Some(spec);
            let report = select::select(PROVIDERS, &compiled, &any(), &inventory);
            report.remote().cloned()
        };
        let Some(before) = choose(None) else { continue };
        for extra in PROVIDERS {
            if extra.status == Status::Beta || extra.priority < before.spec.priority {
                assert_eq!(
                    choose(Some(extra)).as_ref(),
                    Some(&before),
                    "{}",
                    extra.name
                );
            }
        }
    }
}

#[test]
fn rule2_each_fabric_gets_its_own_provider() {
    for (host, stable, beta) in [
        (Host::with("hfi1_0", OMNI_PATH), "psm2", "hfi1-direct"),
        (Host::with("mlx5_0", INFINIBAND), "verbs", "mlx5-direct"),
        (Host::with("mlx5_0", ROCE), "verbs", "mlx5-direct"),
        (Host::with("efa_0", EFA), "efa", "efa-direct"),
        (Host::slingshot(), "cxi", "cxi-direct"),
    ] {
        assert_eq!(roles(&judge(&host, any())), ["shm", stable, "tcp"]);
        assert_eq!(
            roles(&judge(&host, any().allow_beta(true))),
            ["shm", beta, "tcp"]
        );
    }
    let plain = Host::ethernet();
    assert_eq!(roles(&judge(&plain, any())), ["shm", "tcp", "none"]);
    assert_eq!(
        roles(&judge(&plain, any().allow_beta(true))),
        ["shm", "xdp", "tcp"]
    );
}

#[test]
fn rule2_psm3_serves_infiniband_and_roce_when_named() {
    for model in [INFINIBAND, ROCE] {
        let host = Host::with("mlx5_0", model);
        assert_eq!(remote(&judge(&host, list("psm3"))), "psm3 on mlx5_0 port 1");
        let report = judge(&host, list("^verbs"));
        assert_eq!(roles(&report)[1], "tcp");
        assert_says(&candidate(&report, "psm3").reason, "only when named");
    }
}

#[test]
fn rule2_devices_are_known_by_what_they_are() {
    for (name, model, expected) in [
        ("mlx5_0", OMNI_PATH, "hfi1-direct"),
        ("hfi1_0", INFINIBAND, "mlx5-direct"),
        ("rdmap0s6", EFA, "efa-direct"),
        ("efa_0", Model("1d0f:efa0", "efa", "Unknown"), "efa"),
        (
            "mlx5_0",
            Model("15b3:1003", "mlx4_core", "InfiniBand"),
            "verbs",
        ),
        ("efa_0", Model("14e4:1750", "bnxt_en", "Ethernet"), "verbs"),
        ("hfi1_0", Model("434e:0001", "hfi1", "InfiniBand"), "opx"),
        ("ib", Model("1077:7322", "ib_qib", "InfiniBand"), "psm"),
        ("ib", Model("1137:00cf", "usnic_verbs", "Ethernet"), "usnic"),
    ] {
        let report = judge(&Host::with(name, model), any().allow_beta(true));
        assert_eq!(remote(&report), format!("{expected} on {name} port 1"));
    }
}

#[test]
fn rule3_a_preference_is_weighed_only_among_the_providers_that_remain() {
    let specs = table_with("shm", |spec| spec.caps |= Caps::HMEM);
    let report = judge_with(
        &specs,
        &Host::with("efa_0", EFA),
        list("^shm").prefer(Caps::HMEM),
    );
    assert_eq!(roles(&report), ["efa", "efa", "tcp"]);
    assert_eq!(report.dropped(), Caps::HMEM);
    assert_says(report.to_string(), "dropped:  hmem");
}

#[test]
fn rule3_a_preference_outweighs_priority_and_the_report_says_so() {
    let specs = table_with("udp", |spec| spec.caps |= Caps::HMEM);
    let report = judge_with(&specs, &Host::ethernet(), any().prefer(Caps::HMEM));
    assert_eq!(roles(&report), ["udp", "udp", "tcp"]);
    assert_eq!(report.dropped(), Caps::NONE);
    assert_says(
        &candidate(&report, "shm").reason,
        "lacks the preferred hmem",
    );
}

#[test]
fn rule3_a_required_capability_is_never_dropped() {
    let host = Host::with("efa_0", EFA);
    let specs = table_with("shm", |spec| spec.caps |= Caps::HMEM);
    assert_fails(
        &judge_with(&specs, &host, list("^shm").require(Caps::HMEM)),
        "hmem",
    );
    let report = judge(&host, list("shm").require(Caps::REMOTE_COMM));
    assert_fails(&report, "only this host");
    assert_eq!(candidate(&report, "shm").verdict, Verdict::Lacking);
    let report = judge(
        &host,
        any().require(Caps::REMOTE_COMM | Caps::KERNEL_BYPASS),
    );
    assert_eq!(roles(&report), ["shm", "efa", "none"]);
}

#[test]
fn rule4_an_excluded_provider_is_never_opened_or_warned_about() {
    let host = Host::with("mlx5_0", INFINIBAND);
    let one_sided = Caps::RMA | Caps::ATOMIC;
    let (report, tried) = open(&host, list("^shm,tcp").require(one_sided), &[]);
    assert_eq!(roles(&report.unwrap()), ["verbs", "verbs", "none"]);
    assert_eq!(tried, ["verbs"]);

    host.unplug("mlx5_0");
    let (report, tried) = open(&host, list("^verbs"), &[]);
    assert_eq!(report.unwrap().warnings(), [""; 0]);
    assert_eq!(tried, ["tcp", "shm"]);
}

#[test]
fn rule5_what_a_provider_cannot_do_is_refused_at_selection() {
    let host = Host::with("hfi1_0", OMNI_PATH);
    let (result, tried) = open(&host, list("opx").require(Caps::WAIT_FD), &[]);
    assert_fails(result.unwrap_err().report(), "opx: lacks wait_fd");
    assert_eq!(tried, [""; 0]);
}

#[test]
fn rule5_a_probe_can_lower_what_a_spec_claims_but_not_raise_it() {
    let inventory = inventory(&Host::with("hfi1_0", OMNI_PATH));
    let request = any().require(Caps::WAIT_FD).prefer(Caps::HMEM);
    let report = select::settle(PROVIDERS, &|_| true, &request, &inventory, &mut |choice| {
        Ok(match choice.spec.name {
            "psm2" => choice.spec.caps.difference(Caps::WAIT_FD),
            _ => choice.spec.caps | Caps::HMEM,
        })
    });
    let report = report.unwrap();
    assert_eq!(roles(&report)[1], "verbs");
    assert_eq!(report.dropped(), Caps::HMEM);
    assert_warns_once(&report, "psm2: lacks wait_fd once opened");
}

#[test]
fn rule6_an_unusable_device_draws_one_warning_with_the_cause() {
    let port = "class/infiniband/hfi1_0/ports/1";
    for (attribute, value, cause) in [
        ("state", "1: DOWN", "hfi1_0 port 1 is down"),
        ("state", "2: INIT", "subnet manager"),
        ("lid", "0x0", "has no LID"),
    ] {
        let host = Host::with("hfi1_0", OMNI_PATH);
        host.set(&format!("{port}/{attribute}"), value);
        let report = judge(&host, any());
        assert_eq!(remote(&report), "tcp on eth0");
        assert_warns_once(&report, cause);
        assert_eq!(report.warnings()[0].matches("hfi1_0").count(), 1);
    }
    let host = Host::slingshot();
    host.set("class/cxi_user/cxi0/device/properties/pct_eq", "0");
    assert_warns_once(&judge(&host, any()), "no retry handler");
}

#[test]
fn rule6_a_failure_at_open_moves_on_and_each_provider_is_tried_once() {
    let host = Host::with("hfi1_0", OMNI_PATH);
    let (report, tried) = open(&host, any(), &["psm2", "verbs", "psm3"]);
    let report = report.unwrap();
    assert_eq!(tried, ["psm2", "verbs", "psm3", "tcp", "shm"]);
    assert_eq!(roles(&report), ["shm", "tcp", "none"]);
    assert_warns_once(&report, "psm2: cannot load its library");

    let report = open(&host, any(), &["shm"]).0.unwrap();
    assert_eq!(roles(&report), ["psm2", "psm2", "tcp"]);
    assert_warns_once(&report, "shm: cannot load");

    let report = open(&host, any(), &["tcp"]).0.unwrap();
    assert_eq!(roles(&report), ["shm", "psm2", "none"]);
    assert_warns_once(&report, "peers without psm2 cannot be reached");
}

#[test]
fn rule6_a_device_whose_provider_is_not_built_draws_a_warning() {
    let inventory = inventory(&Host::with("mlx5_0", INFINIBAND));
    let report = select::select(PROVIDERS, &|spec| spec.name != "verbs", &any(), &inventory);
    assert_eq!(roles(&report)[1], "tcp");
    assert_warns_once(&report, "verbs: ");
}

#[test]
fn rule6_a_pinned_provider_or_required_bypass_gives_an_error() {
    let host = Host::with("mlx5_0", INFINIBAND);
    let insistent = [
        list("verbs"),
        list("shm,verbs"),
        any().require(Caps::KERNEL_BYPASS),
    ];
    for request in insistent.clone() {
        let error = open(&host, request, &["verbs"]).0.unwrap_err();
        assert_fails(error.report(), "verbs: cannot load its library");
        assert_says(error.to_string(), &error.report().candidate_table());
    }
    host.unplug("mlx5_0");
    for request in insistent {
        assert_fails(&judge(&host, request), "mlx5_0 port 1 is down");
    }
    let report = judge(&host, list("verbs,tcp"));
    assert_eq!(roles(&report), ["tcp", "tcp", "none"]);
    assert_warns_once(&report, "is down");
}

#[test]
fn rule6_losing_the_network_altogether_is_not_silent() {
    let report = judge(&Host::ethernet(), any().require(Caps::KERNEL_BYPASS));
    assert_eq!(roles(&report), ["shm", "none", "none"]);
    assert_warns_once(&report, "other hosts cannot be reached");
    assert_warns_once(&report, "--allow-beta");
    assert_eq!(judge(&Host::ethernet(), list("shm")).warnings(), [""; 0]);
}

#[test]
fn rule7_a_link_that_is_up_comes_first() {
    let host = Host::with("mlx5_0", INFINIBAND);
    host.port("mlx5_0", 2, "InfiniBand");
    host.unplug("mlx5_0");
    let report = judge(&host, any());
    assert_eq!(remote(&report), "verbs on mlx5_0 port 2");
    assert_eq!(report.warnings(), [""; 0]);
}

#[test]
fn rule7_real_comes_before_virtual_and_loopback_last() {
    let host = Host::ethernet();
    host.virtual_netdev("a-veth");
    host.virtual_netdev("a-bridge");
    host.set("class/net/a-bridge/bridge/stp_state", "0");
    let request = any().require(Caps::REMOTE_COMM);
    for name in ["eth0", "a-veth", "a-bridge", "lo"] {
        let report = judge(&host, request.clone());
        assert_eq!(remote(&report), format!("tcp on {name}"));
        assert_eq!(report.warnings().len(), usize::from(name == "lo"));
        host.set(&format!("class/net/{name}/operstate"), "down");
    }
    assert_fails(&judge(&host, request), "is down");
}

#[test]
fn rule7_a_roce_port_with_a_working_interface_comes_first() {
    let host = Host::with("mlx5_0", ROCE);
    host.rdma("mlx5_1", ROCE);
    host.netdev_on("class/infiniband/mlx5_0/device", "ens1");
    host.netdev_on("class/infiniband/mlx5_1/device", "ens2");
    host.set("class/net/ens1/operstate", "down");
    assert_eq!(remote(&judge(&host, any())), "verbs on mlx5_1 port 1");
}

#[test]
fn rule7_a_bond_stands_for_its_nics() {
    let host = Host::ethernet();
    host.virtual_netdev("a-veth");
    host.virtual_netdev("bond0");
    host.link("class/net/eth0/master", "class/net/bond0");
    assert_eq!(remote(&judge(&host, any())), "tcp on bond0");
    host.virtual_netdev("b-vlan");
    host.link("class/net/bond0/upper_b-vlan", "class/net/b-vlan");
    assert_eq!(remote(&judge(&host, any())), "tcp on b-vlan");
}

#[test]
fn rule7_soft_roce_comes_after_a_nic_and_is_no_kernel_bypass() {
    let host = Host::with("z_nic", ROCE);
    host.set("class/infiniband/rxe0/parent", "eth0");
    host.port("rxe0", 1, "Ethernet");
    assert_eq!(remote(&judge(&host, any())), "verbs on z_nic port 1");
    host.unplug("z_nic");
    let report = judge(&host, any());
    assert_eq!(remote(&report), "verbs on rxe0 port 1");
    assert_warns_once(&report, "z_nic port 1 is down");
    assert_fails(
        &judge(&host, any().require(Caps::KERNEL_BYPASS)),
        "software device",
    );
}

#[test]
fn rule7_the_nearest_numa_node_wins_unless_its_link_is_much_slower() {
    let host = Host::with("mlx5_0", INFINIBAND);
    host.rdma("mlx5_1", INFINIBAND);
    host.set("class/infiniband/mlx5_1/device/numa_node", "1");
    assert_eq!(inventory(&host).numa_nodes(), [0, 1]);
    for (node, distances) in ["10 21 32", "21 10 12", "32 12 10"].iter().enumerate() {
        host.set(
            &format!("devices/system/node/node{node}/distance"),
            distances,
        );
    }
    let from = |node| {
        let inventory = inventory(&host).on_numa_node(node);
        let report = select::select(PROVIDERS, &|_| true, &any(), &inventory);
        report.remote().unwrap().device.name.clone()
    };
    assert_eq!(inventory(&host).numa_nodes(), [0, 1, 2]);
    assert_eq!([0, 1, 2].map(from), ["mlx5_0", "mlx5_1", "mlx5_1"]);

    // The caller's node is the one with the CPUs that it may run on.
    host.set("devices/system/node/node0/cpulist", "5000-5001");
    host.set("devices/system/node/node1/cpulist", "0,1-1023");
    assert_eq!(remote(&judge(&host, any())), "verbs on mlx5_1 port 1");

    host.set(
        "class/infiniband/mlx5_0/ports/1/rate",
        "200 Gb/sec (4X HDR)",
    );
    assert_eq!(from(1), "mlx5_1");
    host.set(
        "class/infiniband/mlx5_0/ports/1/rate",
        "400 Gb/sec (4X NDR)",
    );
    assert_eq!(from(1), "mlx5_0");
}

#[test]
fn rule7_the_order_of_enumeration_does_not_matter() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut names = ["mlx5_10", "mlx5_2", "mlx5_3", "mlx5_11"];
    let mut specs = PROVIDERS.to_vec();
    for _ in 0..8 {
        random.shuffle(&mut names);
        random.shuffle(&mut specs);
        let host = Host::ethernet();
        for name in names {
            host.rdma(name, INFINIBAND);
        }
        assert_eq!(
            remote(&judge_with(&specs, &host, any())),
            "verbs on mlx5_2 port 1"
        );
    }
}

#[test]
fn rule7_any_of_a_nics_names_selects_it() {
    let host = Host::with("mlx5_0", ROCE);
    host.rdma("mlx5_1", ROCE);
    host.netdev_on("class/infiniband/mlx5_1/device", "ens2");
    for name in ["mlx5_1", " MLX5_1 ", "mlx5_1:1", "ens2", "0000:02:00.0"] {
        let report = judge(&host, any().device(name));
        assert_eq!(remote(&report), "verbs on mlx5_1 port 1", "{name}");
        assert_eq!(
            report.remote().unwrap().device.netdev.as_deref(),
            Some("ens2")
        );
        assert_eq!(report.fallback().unwrap().device.name, "ens2");
    }
    assert_eq!(remote(&judge(&host, any().device("eth0"))), "tcp on eth0");
    assert_eq!(
        remote(&judge(&Host::slingshot(), list("tcp").device("cxi0"))),
        "tcp on hsn0"
    );
    assert_fails(&judge(&host, any().device("mlx5_1:2")), "unknown device");
    assert_fails(
        &judge(&host, list("shm,verbs").device("eth0")),
        "eth0 is not on InfiniBand",
    );
}

#[test]
fn rule7_each_port_of_a_nic_has_its_own_interface() {
    let host = Host::with("mlx4_0", Model("15b3:1003", "mlx4_core", "InfiniBand"));
    host.port("mlx4_0", 2, "InfiniBand");
    for (name, dev_port) in [("ib0", "0"), ("ib1", "1")] {
        host.netdev_on("class/infiniband/mlx4_0/device", name);
        host.set(&format!("class/net/{name}/dev_port"), dev_port);
    }
    assert_eq!(
        remote(&judge(&host, any().device("ib1"))),
        "verbs on mlx4_0 port 2"
    );
}

#[test]
fn rule7_a_job_on_one_host_keeps_sockets_on_loopback() {
    let host = Host::ethernet();
    let request = any().loopback_only(true).allow_beta(true);
    let report = judge(&host, request.clone());
    assert_eq!(remote(&report), "tcp on lo");
    assert_eq!(report.warnings(), [""; 0]);
    assert_fails(
        &judge(&host, request.clone().providers("xdp")),
        "name a device",
    );
    assert_eq!(
        remote(&judge(&host, request.clone().device("eth0"))),
        "xdp on eth0"
    );
    assert_eq!(
        roles(&judge(&Host::with("efa_0", EFA), request))[1],
        "efa-direct"
    );
}

#[test]
fn rule8_diagnosis_names_the_variables_that_are_missing() {
    let host = Host::slingshot();
    assert_says(
        &candidate(&judge(&host, any()), "cxi").reason,
        "SLINGSHOT_VNIS is not set",
    );
    let error = open(&host, list("cxi"), &["cxi"]).0.unwrap_err();
    assert_fails(error.report(), "SLINGSHOT_SVC_IDS is not set");

    let host = Host::with("mlx5_0", ROCE);
    let reason = |value| {
        let inventory = inventory(&host).with_variables([("PSM3_MULTI_EP", value)]);
        let report = select::select(PROVIDERS, &|_| true, &list("psm3"), &inventory);
        candidate(&report, "psm3").reason.clone()
    };
    assert_says(reason(""), "PSM3_MULTI_EP=1 is not set");
    assert_says(reason("0"), "needs PSM3_MULTI_EP=1, not \"0\"");
    for value in ["1", "Yes"] {
        assert!(!reason(value).contains("PSM3_MULTI_EP"));
    }
}

#[test]
fn hmem_needs_a_gpu_and_favours_no_provider() {
    let host = Host::with("efa_0", EFA);
    let on = |has_gpu, request: tautline::select::Request| {
        let inventory = inventory(&host).with_gpu(has_gpu);
        tautline::select::select(tautline::select::PROVIDERS, &|_| true, &request, &inventory)
    };
    for request in [any(), list("^shm"), list("tcp")] {
        let plain = on(true, request.clone());
        for wanted in [
            request.clone().prefer(Caps::HMEM),
            request.clone().require(Caps::HMEM),
        ] {
            let report = on(true, wanted);
            assert_eq!(
                (roles(&report), report.dropped()),
                (roles(&plain), Caps::NONE)
            );
        }
        let without = on(false, request.clone().prefer(Caps::HMEM));
        assert_eq!(
            (roles(&without), without.dropped()),
            (roles(&plain), Caps::HMEM)
        );
        assert_fails(&on(false, request.require(Caps::HMEM)), "there is no GPU");
    }
}
