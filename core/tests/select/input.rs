//! Provider lists and variables, as people type them.

use proptest::prelude::{ProptestConfig, prop_assert, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;
use tautline::select::{self, PROVIDERS, Request, Verdict};

use crate::host::{Host, INFINIBAND, OMNI_PATH};
use crate::*;

fn from(variables: &[(&str, &str)]) -> Request {
    any().with_variables(variables.iter().copied()).unwrap()
}

#[test]
fn fi_provider_keeps_its_meaning() {
    let host = Host::with("mlx5_0", INFINIBAND);
    let everything = ["shm", "verbs", "tcp"];
    let only = |name| [name, name, "none"];
    for (value, expected) in [
        ("verbs;ofi_rxm", only("verbs")),
        ("verbs,rxm", only("verbs")),
        ("verbs,ofi_rxm", only("verbs")),
        (" Verbs ; OFI_RXM ,", only("verbs")),
        ("tcp;ofi_rxm", only("tcp")),
        ("udp;ofi_rxd", only("udp")),
        ("net", only("tcp")),
        ("ucx,tcp", only("tcp")),
        ("tcp,^udp", only("tcp")),
        ("tcp,verbs,shm", everything),
        ("^verbs,tcp", ["shm", "udp", "none"]),
        ("^verbs,^tcp", ["shm", "udp", "none"]),
        (", ^ verbs tcp", ["shm", "udp", "none"]),
        ("^verbs;ofi_rxm", ["shm", "tcp", "none"]),
        ("^tcp;ofi_rxm", everything),
        ("^ofi_rxm", everything),
        ("^sockets,udp,rstream,usnic,net", everything),
        ("tautline", everything),
        (" ", everything),
        (",", everything),
    ] {
        let report = judge(&host, from(&[("FI_PROVIDER", value)]));
        assert_eq!(roles(&report), expected, "{value:?}");
        assert_eq!(report.warnings(), [""; 0], "{value:?}");
    }
    assert_fails(
        &judge(&host, from(&[("FI_PROVIDER", "ofi_rxm")])),
        "a libfabric layer",
    );
    assert_fails(
        &judge(&host, from(&[("FI_PROVIDER", "ucx")])),
        "does not have",
    );
}

#[test]
fn our_list_is_an_order_of_preference() {
    let host = Host::with("mlx5_0", INFINIBAND);
    let report = judge(&host, from(&[("TAUTLINE_PROVIDER", "tcp,verbs,shm")]));
    assert_eq!(roles(&report), ["tcp", "tcp", "none"]);
    assert_says(&candidate(&report, "verbs").reason, "listed after tcp");
    assert_eq!(
        roles(&judge(&host, list("shm,udp,tcp"))),
        ["shm", "udp", "tcp"]
    );
    assert_eq!(roles(&judge(&host, list("cxi,verbs")))[1], "verbs");
}

#[test]
fn a_setting_beats_a_variable_and_an_empty_variable_is_unset() {
    let host = Host::with("hfi1_0", OMNI_PATH);
    let both = [("TAUTLINE_PROVIDER", "udp"), ("FI_PROVIDER", "tcp")];
    assert_eq!(roles(&judge(&host, from(&both)))[1], "udp");
    assert_eq!(
        roles(&judge(&host, from(&[("TAUTLINE_PROVIDER", ""), both[1]])))[1],
        "tcp"
    );
    assert_eq!(roles(&judge(&host, from(&both).providers("opx")))[1], "opx");
    assert_eq!(
        roles(&judge(&host, list("opx").with_variables(both).unwrap()))[1],
        "opx"
    );
    assert_eq!(
        roles(&judge(&host, from(&both[1..]).ignore_fi_provider()))[1],
        "psm2"
    );
    assert_eq!(
        roles(&judge(&host, from(&both).ignore_fi_provider()))[1],
        "udp"
    );

    let ignored_first = any().ignore_fi_provider().with_variables([both[1]]);
    assert_eq!(roles(&judge(&host, ignored_first.unwrap()))[1], "psm2");

    let device = [("TAUTLINE_DEVICE", "lo")];
    assert_eq!(remote(&judge(&host, from(&device))), "tcp on lo");
    assert_eq!(
        remote(&judge(&host, from(&device).device("eth0"))),
        "tcp on eth0"
    );

    let beta = |value| [("TAUTLINE_ALLOW_BETA", value)];
    assert_eq!(roles(&judge(&host, from(&beta("Yes\r"))))[1], "hfi1-direct");
    assert_eq!(roles(&judge(&host, from(&beta("0"))))[1], "psm2");
    assert_eq!(
        roles(&judge(&host, from(&beta("1")).allow_beta(false)))[1],
        "psm2"
    );
    assert_says(
        any().with_variables(beta("maybe")).unwrap_err().to_string(),
        "use 1 or 0",
    );
    assert!(any().allow_beta(true).with_variables(beta("maybe")).is_ok());
}

#[test]
fn four_mistakes_get_four_messages() {
    let host = Host::ethernet();
    assert_fails(
        &judge(&host, list("vrebs")),
        "unknown provider `vrebs`; did you mean `verbs`?",
    );
    assert_fails(
        &judge(&host, list("psm2")),
        "psm2: no Omni-Path device found",
    );
    let failed = open(&host, list("sockets"), &["sockets"]).0.unwrap_err();
    assert_fails(failed.report(), "sockets: cannot load its library");

    for (feature, advice) in [
        (Some("ofi"), "Cargo feature `ofi`"),
        (None, "left out of this build"),
    ] {
        let specs = table_with("psm2", |spec| spec.select.feature = feature);
        let report = select::select(&specs, &|_| false, &list("psm2"), &inventory(&host));
        assert_fails(&report, advice);
    }
}

#[test]
fn a_misspelling_is_fatal_unless_libfabric_would_carry_on() {
    let host = Host::ethernet();
    for misspelt in ["tcp,upd", "^upd"] {
        assert_fails(&judge(&host, list(misspelt)), "did you mean `udp`?");
        let report = judge(&host, from(&[("FI_PROVIDER", misspelt)]));
        assert_eq!(roles(&report)[1], "tcp");
        assert_warns_once(&report, "did you mean `udp`?");
    }
    assert_fails(
        &judge(&host, from(&[("FI_PROVIDER", "upd")])),
        "did you mean `udp`?",
    );
    assert_fails(&judge(&host, list("mlx5")), "did you mean `mlx5-direct`?");
    assert_fails(
        &judge(&host, list("tcp;ofi_rmx")),
        "did you mean `ofi_rxm`?",
    );
    assert_fails(&judge(&host, any().device("eht0")), "did you mean `eth0`?");
}

#[test]
fn a_near_miss_of_a_variable_draws_a_warning() {
    let host = Host::ethernet();
    for (name, meant) in [
        ("FI_PROPVIDER", "FI_PROVIDER"),
        ("fi_provider", "FI_PROVIDER"),
        ("TAUTLINE_PROVIDERS", "TAUTLINE_PROVIDER"),
        ("TAUTLINE_DEVCIE", "TAUTLINE_DEVICE"),
        ("TAUTLINE_LOG_LEVEL", "TAUTLINE_LOG"),
    ] {
        assert_warns_once(
            &judge(&host, from(&[(name, "x")])),
            &format!("did you mean {meant}?"),
        );
    }
    for name in [
        "FI_PROVIDER_PATH",
        "FI_LOG_PROV",
        "FI_LOG_LEVEL",
        "AI_PROVIDER",
        "CI_LOG_LEVEL",
    ] {
        assert_eq!(judge(&host, from(&[(name, "x")])).warnings(), [""; 0]);
    }
}

#[test]
fn any_text_gives_a_choice_within_the_list_or_a_cause() {
    let inventory = inventory(&Host::with("hfi1_0", OMNI_PATH));
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let text = "(tcp|SHM|verbs|opx|ofi_rxm|lo|[,;^ :/]|\\PC){0,6}";
    proptest!(config, |(providers in text, device in proptest::option::of(text))| {
        let request = list(&providers).device(&device.unwrap_or_default());
        let report = select::select(PROVIDERS, &|_| true, &request, &inventory);
        let chosen = report.local().or(report.remote());
        prop_assert_eq!(chosen.is_none(), report.failure().is_some());
        if let Some(choice) = chosen {
            prop_assert_eq!(candidate(&report, choice.spec.name).verdict, Verdict::Selected);
            prop_assert!(select::parse_providers(&providers, PROVIDERS).unwrap().contains(&choice.spec));
        }
    });
}

#[test]
fn control_characters_in_names_are_escaped() {
    let host = Host::bare();
    host.nic("e\x1b[2J");
    let near_miss = [("TAUTLINE_DEVIC\x1b", "x")];
    for request in [
        list("tcp"),
        list("tcp").device("x\x07"),
        list("t\x1bcp"),
        from(&near_miss),
    ] {
        let report = judge(&host, request);
        let text = format!("{report}{}", report.warnings().concat());
        assert!(
            text.contains("\\u{") && !text.contains(['\x1b', '\x07']),
            "{text:?}"
        );
    }
}

#[test]
fn libfabrics_prefix_stands_in_for_an_unset_variable() {
    let (host, theirs) = (Host::ethernet(), ("FI_TAUTLINE_PROVIDER", "udp"));
    let remote = |variables: &[_]| judge(&host, from(variables)).remote().unwrap().spec.name;
    assert_eq!(remote(&[theirs]), "udp");
    assert_eq!(remote(&[theirs, ("TAUTLINE_PROVIDER", "tcp")]), "tcp");
}
