//! What an address has no room for is exchanged on contact.

use std::time::Duration;

use tautline::{Config, Error, Event, Reliable};
use tautline_transport::datagram::{Arrivals, Datagram, Header};
use tautline_transport::{Address, Busy, Driver, Link, Loss, OpenError, Route, Setup, SourceBuf};

/// A network with the longest names that there can be, and nobody else on it.
struct Verbose;

tautline_transport::driver!(
    Verbose,
    text = r#"
        format = 1
        name = "verbose"
        summary = "Fills the address"
        status = "stable"
        priority = 900
        wire_id = 201
        tested_on = "This test"
        caps = ["msg", "remote_comm"]
        link = { reliable = false, ordered = false }
        select = { fabrics = ["loopback"] }
    "#
);

tautline::registry! {
    enum Providers {
        Verbose(Reliable<Verbose>),
    }
}

impl Driver for Verbose {
    fn open(_: &Setup) -> Result<Self, OpenError> {
        Ok(Self)
    }

    fn iface_address(&self) -> Vec<u8> {
        vec![1; Address::MAX_IFACE_ADDRESS]
    }
}

impl Datagram for Verbose {
    const LINK: Link = spec::SPEC.link;

    type Path = ();

    fn reaches(&self, _: &Address) -> bool {
        false
    }

    fn resolve(&mut self, _: &Address) -> Result<(), Loss> {
        Ok(())
    }

    fn route(&self, (): &()) -> Route {
        Route::new(&spec::SPEC, "lo")
    }

    fn send(&mut self, (): &(), _: &Header, _: SourceBuf<'_>) -> Result<(), Busy> {
        Err(Busy)
    }

    fn poll(&mut self, _: &mut impl Arrivals<()>) -> bool {
        false
    }
}

#[test]
fn a_path_that_the_address_has_no_room_for_is_learnt_on_contact() {
    let config = Config::new().device("lo").timeout(Duration::from_secs(60));
    let mut crowded = config.open_in::<Providers>().unwrap();
    let mut plain = config.providers("tcp").open().unwrap();
    let address = crowded.address();
    assert!(matches!(plain.peer(&address), Err(Error::NoRoute { .. })));

    let peer = crowded.peer(&plain.address()).unwrap();
    crowded.send(peer, 1, b"first").unwrap();
    crowded.disconnect(peer).unwrap();
    plain.recv(1, &mut [0; 8]).unwrap();
    while !matches!(plain.next_event().unwrap(), Event::Gone(_)) {}

    let back = plain.peer(&address).unwrap();
    plain.send(back, 2, b"second").unwrap();
    assert_eq!(plain.route(back).unwrap().provider, "tcp");
    crowded.listen("127.0.0.1:0", None).unwrap();
    assert_eq!(crowded.recv(2, &mut [0; 8]).unwrap().len, 6);
}
