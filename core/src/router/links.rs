//! An endpoint's network links, and the NICs under them.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::net::SocketAddr;

use tautline_transport::{Address, Device, Spec, Transport, ip};

use super::wire::NO_NIC;

/// The paths that one endpoint may offer.
pub(super) const MAX_OFFERS: usize = 32;
/// What a rate counts as if not even the best device's is known, in Mb/s.
const USUAL_RATE: u32 = 10_000;

/// A network link that is open, as [`Multipath`](super::Multipath) takes it.
#[derive(Debug)]
pub struct Member<L> {
    /// The link.
    pub link: L,
    /// Its provider.
    pub spec: &'static Spec,
    /// What it was opened on.
    pub device: Device,
    /// Its entry for an address.
    pub iface_address: Vec<u8>,
}

/// One end of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Nic {
    /// Its endpoint's number for it.
    pub number: u8,
    /// In Mb/s.
    pub rate: u32,
}

impl Nic {
    pub const UNKNOWN: Self = Self {
        number: NO_NIC,
        rate: 0,
    };
}

/// The better path has the greater: an earlier provider, and then a higher rate.
pub(super) type Merit = (Reverse<u8>, u32);

#[derive(Debug)]
pub(super) struct Link<L> {
    pub link: L,
    pub spec: &'static Spec,
    pub device: Device,
    /// Its provider's place in the order of preference.
    pub class: u8,
    /// Whether it can hold several connections to one endpoint.
    pub has_sockets: bool,
    /// Each NIC's name and addresses.
    pub nics: Vec<(Nic, String, Vec<Address>)>,
    /// Polls to sit out, and what that follows from.
    pub rest: u32,
    pub empty_polls: u32,
}

impl<L: Transport> Link<L> {
    pub fn all(members: Vec<Member<L>>, own: &Address) -> Vec<Self> {
        let (mut links, mut numbers) = (Vec::<Self>::new(), 0..MAX_OFFERS as u8);
        for Member {
            link,
            spec,
            device,
            iface_address,
        } in members
        {
            let port = link.listening_port();
            let address = |entry: &[u8]| own.without_links().with_link(spec.wire_id, entry);
            // Beside a NIC whose rate is known, a device without one is a tunnel or a bridge.
            let unknown = device.rate_mbps.map_or(USUAL_RATE, |_| 1);
            let offered = device.offered_addresses();
            let devices = device
                .with_others()
                .take(if port.is_some() { usize::MAX } else { 1 });
            let nics = devices.zip(&mut numbers).map(|(device, number)| {
                let addresses = match port {
                    Some(port) => (device.addresses.iter().filter(|ip| offered.contains(ip)))
                        .filter_map(|&ip| address(&ip::to_iface_address(SocketAddr::new(ip, port))))
                        .collect(),
                    None => Vec::from_iter(address(&iface_address)),
                };
                let rate = device
                    .rate_mbps
                    .map_or(unknown, |rate| rate.try_into().unwrap_or(u32::MAX));
                (Nic { number, rate }, ip::carrier(device, false), addresses)
            });
            links.push(Self {
                nics: nics.collect(),
                class: links
                    .last()
                    .map_or(0, |last| last.class + u8::from(last.spec.name != spec.name)),
                has_sockets: port.is_some(),
                link,
                spec,
                device,
                rest: 0,
                empty_polls: 0,
            });
        }
        links
    }

    /// The NIC that a route names.
    pub fn nic(&self, device: &str) -> Nic {
        let found = self
            .nics
            .iter()
            .find(|(_, name, _)| !self.has_sockets || name == device);
        found.map_or(Nic::UNKNOWN, |(nic, ..)| *nic)
    }

    /// An answer is likely, so it is polled at every turn again.
    #[inline(always)]
    pub fn rouse(&mut self) {
        (self.empty_polls, self.rest) = (0, 0);
    }
}
