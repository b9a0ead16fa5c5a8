//! The real engine and reliability layer, over a seeded network that runs on its own clock.

pub mod heap;
pub mod traffic;

mod link;
mod network;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tautline::providers::udp::spec::SPEC;
use tautline::{Address, Config, Endpoint, Member, Multipath, Reliable, Transport, Wait};
use tautline_transport::datagram::Datagram;
use tautline_transport::{Device, Identity, Mark, Setup};

pub use self::link::Wire;
use self::network::Network;
pub use self::network::{Conditions, Tally, World};

/// A link that loses, repeats and corrupts packets, as Ethernet may.
pub type Lossy = Wire<false, false>;
/// A link that loses packets and has its own checksum, as Omni-Path has.
pub type Checked = Wire<false, true>;
/// A link that only reorders, as EFA does.
pub type Unordered = Wire<true, true>;

/// An endpoint in a [`World`].
pub struct Node<D: Datagram> {
    /// Its blocking calls time out at once.
    pub endpoint: Endpoint<Reliable<D>>,
}

impl World {
    /// A world in which everything follows from `seed`.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        Self(Arc::new(Mutex::new(Network::new(seed, conditions))))
    }

    fn network(&self) -> MutexGuard<'_, Network> {
        self.0.lock().unwrap_or_else(|poison| poison.into_inner())
    }

    /// The address of a new endpoint on a host.
    pub fn address_on(&self, host: u32) -> Address {
        let rng = &mut self.network().rng;
        let identity = Identity {
            id: rng.u64(..),
            secret: rng.u64(..),
            host: [0; 6],
        };
        let address = Address::new(identity).with_link(SPEC.wire_id, &host.to_le_bytes());
        address.expect("an address has room for four bytes")
    }

    /// Starts an endpoint on a host, in the place of any that was there.
    pub fn start<const RELIABLE: bool, const CHECKED: bool>(
        &self,
        host: u32,
        silence: Duration,
    ) -> Node<Wire<RELIABLE, CHECKED>> {
        let address = self.address_on(host);
        let (setup, config) = self.settings(address.identity(), silence);
        let life = self.network().boot(host);
        let link = Reliable::over(Wire::new(self.clone(), host, life), &setup);
        Node {
            endpoint: Endpoint::over(link, address, &config, setup.clock)
                .expect("a descriptor is free"),
        }
    }

    /// Starts an endpoint with a NIC on each of several hosts' cables.
    pub fn start_multipath(
        &self,
        cables: &[u32],
        silence: Duration,
    ) -> Endpoint<Multipath<Reliable<Lossy>>> {
        self.start_multipath_over(cables, silence, |link| link)
    }

    /// The same, with something of the test's between the router and each link.
    pub fn start_multipath_over<L: Transport>(
        &self,
        cables: &[u32],
        silence: Duration,
        mut wrap: impl FnMut(Reliable<Lossy>) -> L,
    ) -> Endpoint<Multipath<L>> {
        let identity = self.address_on(cables[0]).identity();
        let identity = Identity {
            host: [cables[0] as u8; 6],
            ..identity
        };
        let address = Address::new(identity).with_link(SPEC.wire_id, &cables[0].to_le_bytes());
        let address = address
            .expect("an address has room for four bytes")
            .with_mark(Mark::Multipath)
            .with_mark(Mark::Attentive);
        let (setup, config) = self.settings(identity, silence);
        let member = |&cable: &u32| {
            let life = self.network().boot(cable);
            let link = Reliable::over(Wire::new(self.clone(), cable, life), &setup);
            Member {
                link: wrap(link),
                spec: &SPEC,
                device: Device::default(),
                iface_address: cable.to_le_bytes().into(),
            }
        };
        let link = Multipath::new(
            cables.iter().map(member).collect(),
            address,
            silence,
            setup.clock.clone(),
        );
        Endpoint::over(link, address, &config, setup.clock).expect("a descriptor is free")
    }

    fn settings(&self, identity: Identity, silence: Duration) -> (Setup, Config) {
        let world = self.clone();
        let setup = Setup {
            clock: tautline_transport::os::Clock::simulated(move || world.now()),
            spec: &SPEC,
            device: Device::default(),
            identity,
            sleeps: false,
            ports: None,
            silence,
        };
        (
            setup,
            Config::new()
                .wait(Wait::Spin)
                .timeout(Duration::ZERO)
                .unreachable_after(silence),
        )
    }

    /// Cuts a host's endpoint off for good, so that dropping it tells nobody.
    pub fn kill(&self, host: u32) {
        self.network().kill(host);
    }

    /// Loses everything to and from a host for a while.
    pub fn partition(&self, host: u32, time: Duration) {
        self.network().partition(host, time);
    }

    /// Changes the conditions for packets sent from now on.
    pub fn change(&self, change: impl FnOnce(&mut Conditions)) {
        change(&mut self.network().conditions);
    }

    /// The time since the start.
    pub fn now(&self) -> Duration {
        self.network().now
    }

    /// Lets exactly this much time pass.
    pub fn pass(&self, time: Duration) {
        self.network().now += time;
    }

    /// Moves on to the next arrival. If none is near, it takes ever longer steps.
    pub fn step(&self) {
        self.network().step();
    }

    /// What the network has done so far.
    pub fn tally(&self) -> Tally {
        self.network().tally
    }
}
