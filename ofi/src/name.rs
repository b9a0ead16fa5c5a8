//! The addresses that libfabric programs hold.

use std::ffi::CStr;
use std::fmt;
use std::net::SocketAddr;

use tautline::Address;
use tautline_transport::ip::{from_iface_address, to_iface_address};

/// Starts the bytes of a [`Name::Place`]. An [`Address`] starts with its version instead.
const PLACE: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    /// What `fi_getname` gives.
    Endpoint(Address),
    /// What `fi_getinfo` makes of a node and a service: where a server listens.
    Place(SocketAddr),
}

impl Name {
    pub const SIZE: usize = Address::SIZE;

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [PLACE, len, rest @ ..] => {
                from_iface_address(rest.get(..(*len).into())?).map(Self::Place)
            }
            _ => Address::from_bytes(bytes).ok().map(Self::Endpoint),
        }
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        match self {
            Self::Endpoint(address) => address.to_bytes(),
            Self::Place(at) => {
                let (mut bytes, iface_address) = ([PLACE; Self::SIZE], to_iface_address(at));
                bytes[1] = iface_address.len() as u8;
                bytes[2..][..iface_address.len()].copy_from_slice(&iface_address);
                bytes
            }
        }
    }

    pub fn place(self) -> Option<SocketAddr> {
        match self {
            Self::Endpoint(_) => None,
            Self::Place(at) => Some(at),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Endpoint(address) => address.fmt(f),
            Self::Place(at) => at.fmt(f),
        }
    }
}

pub(super) const NAME: &CStr = c"tautline";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_survive_as_bytes_and_garbage_is_no_name() {
        let address = Address::new(tautline_transport::Identity::generate().unwrap());
        let places = ["127.0.0.1:9", "[::1]:9"].map(|at| Name::Place(at.parse().unwrap()));
        for name in places.into_iter().chain([Name::Endpoint(address)]) {
            assert_eq!(Name::from_bytes(&name.to_bytes()), Some(name));
        }
        for byte in 0..=u8::MAX {
            assert_eq!(Name::from_bytes(&[byte; Name::SIZE]), None);
        }
    }
}
