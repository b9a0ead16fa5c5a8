//! The engine runs over a provider that it has never heard of.

use std::time::Duration;

use acme_provider::Acme;
use tautline::conformance::{self, Options};
use tautline::{Config, Error, Filter};

#[test]
fn conforms() {
    let summary =
        conformance::run_in_threads(&Config::new(), Config::open_on::<Acme>, Options::default())
            .unwrap();
    assert_eq!(
        (summary.route.provider, summary.failed()),
        ("acme", 0),
        "{summary:?}"
    );
    assert!(summary.passed() > 30);
}

#[test]
fn carries_messages_and_reports_an_exit() {
    let config = Config::new().timeout(Duration::from_secs(60));
    let (mut here, mut there) = (
        config.open_on::<Acme>().unwrap(),
        config.open_on::<Acme>().unwrap(),
    );
    let peer = here.peer(&there.address()).unwrap();
    assert_eq!(here.route(peer).unwrap().provider, "acme");
    let sent: Vec<u8> = (0..1_000_000u32).map(|at| (at % 251) as u8).collect();
    let receiver = std::thread::spawn(move || {
        let mut got = vec![0; 1_000_000];
        there.recv(5, &mut got).map(|_| got)
    });
    here.send(peer, 5, &sent).unwrap();
    assert!(receiver.join().unwrap().unwrap() == sent);
    let after = here.recv(Filter::ANY_TAG.from_peer(peer), &mut []);
    assert!(matches!(after, Err(Error::PeerGone(_))), "{after:?}");
}
