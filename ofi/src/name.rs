//! The addresses that libfabric programs hold.

use std::ffi::CStr;
use std::fmt;
use std::net::{SocketAddr, SocketAddrV4};

use tautline::Address;
use tautline_abi::libfabric::{FI_FORMAT_UNSPEC, FI_SOCKADDR, FI_SOCKADDR_IN};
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

/// How a domain's program writes names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// The bytes of a [`Name`].
    #[default]
    Opaque,
    /// A `sockaddr_in`, so every endpoint listens.
    Socket,
}

const INET: [u8; 2] = (libc::AF_INET as u16).to_ne_bytes();

impl Format {
    /// From an `addr_format`.
    pub fn of(code: u32) -> Option<Self> {
        match code {
            FI_FORMAT_UNSPEC => Some(Self::Opaque),
            FI_SOCKADDR | FI_SOCKADDR_IN => Some(Self::Socket),
            _ => None,
        }
    }

    pub fn code(self) -> u32 {
        match self {
            Self::Opaque => FI_FORMAT_UNSPEC,
            Self::Socket => FI_SOCKADDR_IN,
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Opaque => Name::SIZE,
            Self::Socket => size_of::<libc::sockaddr_in>(),
        }
    }

    pub fn read(self, bytes: &[u8]) -> Option<Name> {
        match (self, bytes.strip_prefix(&INET)) {
            (Self::Opaque, _) => Name::from_bytes(bytes),
            (Self::Socket, Some(&[high, low, a, b, c, d, ..])) => {
                let at = SocketAddrV4::new([a, b, c, d].into(), u16::from_be_bytes([high, low]));
                Some(Name::Place(at.into()))
            }
            (Self::Socket, _) => None,
        }
    }

    /// `None` if the format has no room for the name.
    pub fn write(self, name: Name) -> Option<Vec<u8>> {
        match (self, name) {
            (Self::Opaque, _) => Some(name.to_bytes().into()),
            (Self::Socket, Name::Place(SocketAddr::V4(at))) => Some(
                [
                    &INET[..],
                    &at.port().to_be_bytes(),
                    &at.ip().octets(),
                    &[0; 8],
                ]
                .concat(),
            ),
            (Self::Socket, _) => None,
        }
    }

    /// As `fi_av_straddr`. Programs parse libfabric's form of a socket address.
    pub fn show(self, name: Name) -> String {
        match self {
            Self::Opaque => name.to_string(),
            Self::Socket => format!("fi_sockaddr_in://{name}"),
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
