//! Profiles, and what the built-in specs must agree on.

use tautline::select::{self, Caps, PROVIDERS, Profile, Verdict};

use crate::host::{Host, OMNI_PATH};
use crate::*;

#[test]
fn every_profile_is_met_on_plain_ethernet() {
    let host = Host::ethernet();
    for name in ["mpich", "OpenMPI-MTL", "openmpi_btl", "rpc"] {
        let profile = select::parse_profile(name).unwrap();
        let report = judge(&host, any().profile(profile));
        assert_eq!(roles(&report), ["shm", "tcp", "none"]);
        assert_eq!(report.dropped(), profile.preferred);
    }
    assert_says(
        select::parse_profile("mpihc").unwrap_err().to_string(),
        "`mpich`",
    );
}

#[test]
fn a_profile_requires_its_capabilities() {
    let host = Host::with("hfi1_0", OMNI_PATH);
    assert_fails(
        &judge(&host, list("opx").profile(Profile::RPC)),
        "lacks wait_fd",
    );
    assert_fails(
        &judge(&host, list("shm").profile(Profile::OPENMPI_MTL)),
        "remote_comm",
    );
}

#[test]
fn a_profile_requires_its_limits() {
    let host = Host::with("hfi1_0", OMNI_PATH);
    let specs = table_with("psm2", |spec| spec.limits = &[("tag_bits", 60)]);
    assert_eq!(
        roles(&judge_with(&specs, &host, any().profile(Profile::MPICH)))[1],
        "psm2"
    );
    let report = judge_with(&specs, &host, any().profile(Profile::OPENMPI_MTL));
    assert_eq!(candidate(&report, "psm2").verdict, Verdict::Lacking);
    assert_says(
        &candidate(&report, "psm2").reason,
        "tag_bits is 60, and openmpi-mtl needs 64",
    );

    let beyond_the_engine = Profile {
        limits: &[("tag_bits", 96)],
        ..Profile::RPC
    };
    assert!(
        !PROVIDERS
            .iter()
            .any(|spec| beyond_the_engine.is_met_by(spec))
    );
}

#[test]
fn a_build_meets_a_profile_through_its_compiled_providers() {
    tautline::assert_profile!(Profile::MPICH);
    let hmem = Profile {
        required: Caps::HMEM,
        ..Profile::MPICH
    };
    assert_eq!(select::build_meets(&hmem), cfg!(feature = "cuda"));
}

#[test]
fn a_spec_names_the_feature_that_builds_it() {
    let manifest = include_str!("../../Cargo.toml");
    for spec in PROVIDERS {
        let feature = spec.select.feature.expect(spec.name);
        assert_says(manifest, &format!("\n{feature} = ["));
    }
}
