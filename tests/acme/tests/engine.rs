//! The engine, selection and the command work with a provider that they have never heard of.

use std::process::Command;
use std::time::Duration;

use acme_provider::{Acme, Providers};
use serde_json::Value;
use tautline::conformance::{self, Options};
use tautline::{Config, Error, Filter, Registry, Reliable};

fn config() -> Config {
    Config::new().device("lo").timeout(Duration::from_secs(60))
}

#[test]
fn conforms() {
    let open = Config::open_on::<Reliable<Acme>>;
    let summary = conformance::run_in_threads(&config(), open, Options::default()).unwrap();
    assert_eq!(
        (summary.route.provider, summary.failed()),
        ("acme", 0),
        "{summary:?}"
    );
    assert!(summary.passed() > 30);
}

#[test]
fn takes_its_place_in_the_table_by_priority() {
    let place = |name| {
        Providers::SPECS
            .iter()
            .position(|spec| spec.name == name)
            .unwrap()
    };
    assert!(place("verbs") < place("acme") && place("acme") < place("tcp"));
}

#[test]
fn runs_beside_shm_and_tcp_in_one_endpoint() {
    let mut here = config().open_in::<Providers>().unwrap();
    for provider in ["shm", "acme", "tcp"] {
        let mut there = config().providers(provider).open_in::<Providers>().unwrap();
        let peer = here.peer(&there.address()).unwrap();
        assert_eq!(here.route(peer).unwrap().provider, provider);

        let sent: Vec<u8> = (0..1_000_000u32).map(|at| (at % 251) as u8).collect();
        let receiver = std::thread::spawn(move || {
            let mut got = vec![0; 1_000_000];
            there.recv(5, &mut got).map(|_| got)
        });
        here.send(peer, 5, &sent).unwrap();
        let after = here.recv(Filter::ANY_TAG.from_peer(peer), &mut []);
        assert!(matches!(after, Err(Error::PeerGone(_))), "{after:?}");
        assert!(receiver.join().unwrap().unwrap() == sent);
    }
}

fn command(arguments: &str) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_acme-provider"));
    let output = command
        .args(arguments.split(' '))
        .args(["--json", "--device", "lo"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn works_in_the_command() {
    let info = command("info");
    assert_eq!(
        [&info["local"]["provider"], &info["remote"]["provider"]],
        ["shm", "acme"]
    );
    let check = command("check --quick -p acme");
    assert_eq!(
        (&check["provider"], &check["failed"]),
        (&"acme".into(), &0.into())
    );
    assert_eq!(
        command("bench lat --size 8 --seconds 0.05 -p acme")["provider"],
        "acme"
    );
}

#[test]
fn a_claim_that_the_driver_does_not_implement_fails_to_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile-fail/*.rs");
}
