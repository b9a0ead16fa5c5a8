//! An endpoint's address: who it is, and an entry for each of its links.

use std::fmt;
use std::str::FromStr;

use data_encoding::BASE32_DNSSEC;
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::OpenError;

const PREFIX: &str = "tl:";
const ENTRY_BYTES: usize = 39;
/// An entry starts with its provider's wire id and its length.
const ENTRY_HEADER: usize = 2;

/// What an address says of its endpoint beside its links. Marks share a byte with the version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// It can move its traffic with another host from one path to another.
    Multipath = 0x80,
    /// It answers whether or not its program polls.
    Attentive = 0x40,
    /// The first socket address in it is where its server was dialled.
    Dialled = 0x20,
}

const VERSION_BITS: u8 = 0x1f;

/// What tells one endpoint from every other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Identity {
    /// Random and public. A restarted process gets a new one.
    pub id: u64,
    /// Random, and known only to holders of the address. Whoever makes contact must show it.
    pub secret: u64,
    /// Equal for endpoints that share a running kernel and a network namespace.
    pub host: [u8; 6],
}

impl Identity {
    /// A new identity on this host.
    ///
    /// # Errors
    ///
    /// If `/proc` is not mounted.
    pub fn generate() -> Result<Self, OpenError> {
        // Host names and machine ids repeat among containers and cloned images.
        let missing = |error| OpenError::os("identifying this host, which needs /proc", error);
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").map_err(missing)?;
        let network = std::fs::read_link("/proc/thread-self/ns/net").map_err(missing)?;
        let place = [&boot, network.as_os_str().as_encoded_bytes()].concat();
        // The start of the boot id adds bits that one checksum has no room for.
        let sums = [&place[..], &place[..place.len().min(8)]].map(crc32fast::hash);
        let [host @ .., _, _]: [u8; 8] = zerocopy::transmute!(sums.map(u32::to_le_bytes));
        Ok(Self {
            id: random(),
            secret: random(),
            host,
        })
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.id)
    }
}

/// A number that nobody can guess. It costs a system call.
///
/// # Panics
///
/// If the kernel refuses `getrandom`.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .expect("Linux has offered getrandom since 3.17");
    u64::from_ne_bytes(bytes)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fields {
    version: u8,
    id: U64,
    secret: U64,
    host: [u8; 6],
    entries: [u8; ENTRY_BYTES],
    check: U16,
}

impl Fields {
    fn checksum(&self) -> U16 {
        let covered = &self.as_bytes()[..std::mem::offset_of!(Fields, check)];
        (crc32fast::hash(covered) as u16).into()
    }
}

/// Everything needed to reach an endpoint, in 64 bytes or one word of text.
///
/// It holds the endpoint's secret, so give it only to those who may send. `Debug` leaves that out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address(Fields);

/// Why bytes or text are not an address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// The text has the wrong start.
    #[error("a Tautline address starts with `{PREFIX}`; for a HOST:PORT, dial the server instead")]
    Prefix,
    /// It is too short or too long, or a character is wrong.
    #[error("the address is cut short or mistyped; copy it again, whole")]
    Damaged,
    /// It belongs to another wire protocol.
    #[error(
        "the address is for wire version {0} and this program speaks version {v}; \
         run the same release on both sides",
        v = Address::VERSION
    )]
    Version(u8),
}

impl Address {
    /// The length in bytes.
    pub const SIZE: usize = size_of::<Fields>();
    /// The version of the wire protocol. Endpoints talk only to their own.
    pub const VERSION: u8 = 4;
    /// The longest interface address that leaves room for the `shm` entry.
    pub const MAX_IFACE_ADDRESS: usize = 33;

    /// An address with no links yet.
    pub fn new(identity: Identity) -> Self {
        let mut fields = Fields::new_zeroed();
        fields.version = Self::VERSION;
        fields.id = identity.id.into();
        fields.secret = identity.secret.into();
        fields.host = identity.host;
        fields.check = fields.checksum();
        Self(fields)
    }

    /// Adds a link's entry. `None` if there is no room.
    pub fn with_link(self, wire_id: u8, iface_address: &[u8]) -> Option<Self> {
        let used: usize = self.links().map(|(_, at)| ENTRY_HEADER + at.len()).sum();
        let entry = [
            &[wire_id, u8::try_from(iface_address.len()).ok()?],
            iface_address,
        ]
        .concat();
        let Self(mut fields) = self;
        let room = fields.entries.get_mut(used..used + entry.len())?;
        room.copy_from_slice(&entry);
        fields.check = fields.checksum();
        Some(Self(fields))
    }

    /// The same with a mark.
    #[must_use]
    pub fn with_mark(self, mark: Mark) -> Self {
        let Self(mut fields) = self;
        fields.version |= mark as u8;
        fields.check = fields.checksum();
        Self(fields)
    }

    /// Whether it has a mark.
    pub fn has_mark(&self, mark: Mark) -> bool {
        self.0.version & mark as u8 != 0
    }

    /// The same identity and marks, with no links.
    #[must_use]
    pub fn without_links(self) -> Self {
        let Self(mut fields) = self;
        fields.entries.fill(0);
        fields.check = fields.checksum();
        Self(fields)
    }

    /// The longest interface address that can still be added.
    pub fn room(&self) -> usize {
        let used: usize = self.links().map(|(_, at)| ENTRY_HEADER + at.len()).sum();
        (ENTRY_BYTES - used).saturating_sub(ENTRY_HEADER)
    }

    /// Whose address it is.
    pub fn identity(&self) -> Identity {
        Identity {
            id: self.0.id.get(),
            secret: self.0.secret.get(),
            host: self.0.host,
        }
    }

    /// Each link's wire id and interface address.
    pub fn links(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut rest = &self.0.entries[..];
        std::iter::from_fn(move || {
            let (&[wire_id, len], after) = rest.split_first_chunk::<ENTRY_HEADER>()?;
            let (iface_address, after) = after.split_at_checked(len.into())?;
            rest = after;
            (wire_id != 0).then_some((wire_id, iface_address))
        })
    }

    /// The interface address of the link with this wire id.
    pub fn iface_address(&self, wire_id: u8) -> Option<&[u8]> {
        self.links()
            .find_map(|(id, iface_address)| (id == wire_id).then_some(iface_address))
    }

    /// The address as bytes.
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        zerocopy::transmute!(self.0)
    }

    /// The inverse of [`Address::to_bytes`].
    ///
    /// # Errors
    ///
    /// If the bytes are damaged or come from another wire version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, AddressError> {
        let fields = Fields::read_from_bytes(bytes).map_err(|_| AddressError::Damaged)?;
        // Older versions have another checksum.
        if fields.check != fields.checksum() && !(1..Self::VERSION).contains(&fields.version) {
            return Err(AddressError::Damaged);
        }
        if fields.version & VERSION_BITS != Self::VERSION {
            return Err(AddressError::Version(fields.version & VERSION_BITS));
        }
        Ok(Self(fields))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", BASE32_DNSSEC.encode(self.0.as_bytes()))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({:?})", self.identity())
    }
}

impl FromStr for Address {
    type Err = AddressError;

    /// Letter case, white space and a byte-order mark do not matter.
    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text: String = text
            .trim_start_matches('\u{feff}')
            .split_whitespace()
            .collect();
        let text = text.to_ascii_lowercase();
        let digits = text.strip_prefix(PREFIX).ok_or(AddressError::Prefix)?;
        let bytes = BASE32_DNSSEC.decode(digits.as_bytes());
        Self::from_bytes(&bytes.map_err(|_| AddressError::Damaged)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The checksum is linear, so what holds for one address holds for all.
    #[test]
    fn every_mistyped_character_is_noticed() {
        let address = Address::new(Identity::generate().unwrap());
        let text = address.to_string();
        for at in PREFIX.len()..text.len() {
            for digit in ('0'..='9').chain('a'..='v') {
                let mistyped = format!("{}{digit}{}", &text[..at], &text[at + 1..]);
                assert_eq!(mistyped.parse::<Address>().is_ok(), mistyped == text);
            }
        }
    }

    fn sample() -> Address {
        let address = Address::new(Identity::generate().unwrap());
        let address = address.with_link(1, &[7; 2]).unwrap();
        address
            .with_link(9, &[8; Address::MAX_IFACE_ADDRESS])
            .unwrap()
    }

    #[test]
    fn holds_its_links_in_64_bytes() {
        let address = sample();
        assert_eq!(address.to_bytes().len(), 64);
        assert_eq!(address.iface_address(1), Some(&[7; 2][..]));
        assert_eq!(
            address.iface_address(9),
            Some(&[8; Address::MAX_IFACE_ADDRESS][..])
        );
        assert_eq!(address.iface_address(2), None);
        assert_eq!(address.with_link(2, &[]), None);
    }

    #[test]
    fn parses_as_people_paste_it() {
        let address = sample();
        let text = address.to_string();
        let (start, end) = text.split_at(40);
        let pasted = format!("\u{feff} {}\r\n{end}\r\n", start.to_uppercase());
        assert_eq!(pasted.parse(), Ok(address));
        assert_eq!(start.parse::<Address>(), Err(AddressError::Damaged));
        assert_eq!("host:99".parse::<Address>(), Err(AddressError::Prefix));
    }

    #[test]
    fn notices_any_changed_byte() {
        let good = sample().to_bytes();
        for at in 0..good.len() {
            let mut bytes = good;
            bytes[at] ^= 0x10;
            assert_eq!(Address::from_bytes(&bytes), Err(AddressError::Damaged));
        }
    }

    #[test]
    fn random_entries_stay_inside_the_address() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let Address(mut fields) = sample_without_links();
            fields.entries.fill_with(|| rng.u8(..24));
            fields.check = fields.checksum();
            let address = Address::from_bytes(fields.as_bytes()).unwrap();
            let used: usize = address.links().map(|(_, at)| 2 + at.len()).sum();
            assert!(used <= ENTRY_BYTES);
        }
    }

    #[test]
    fn debug_output_keeps_the_secret() {
        assert_eq!(
            format!("{:?}", sample_without_links()),
            "Address(0000000000000001)"
        );
    }

    fn sample_without_links() -> Address {
        Address::new(Identity {
            id: 1,
            secret: 2,
            host: [3; 6],
        })
    }
}
