//! The rendezvous's messages: a header, then a body whose meaning depends on the kind.

use std::io;

use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::backend::{MAX_GATHER_LEN, Place};
use crate::stream::malformed;

/// The last byte is the protocol's version.
const MAGIC: [u8; 7] = *b"tautrv1";

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 7],
    kind: u8,
    len: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Claim {
    rank: U32,
    size: U32,
}

pub(super) const MAX_HELLO_LEN: usize = size_of::<Header>() + size_of::<Claim>() + MAX_TOKEN_LEN;

const HELLO: u8 = 1;
const READY: u8 = 2;
const DATA: u8 = 3;
const GIVE_UP: u8 = 4;
const TIMED_OUT: u8 = 5;
const FAILED: u8 = 6;

#[derive(Debug, PartialEq)]
pub(super) enum Frame {
    /// A member asks to join.
    Hello { place: Place, token: Vec<u8> },
    /// From a member: it has reached a barrier. From the hub: all have, or all have joined.
    Ready,
    /// One rank's part of a gather. The hub answers with every rank's, in order.
    Data(Vec<u8>),
    /// A member's deadline has passed, and it asks who is missing.
    GiveUp,
    /// The ranks that the hub was waiting for when time ran out.
    TimedOut(String),
    /// Why the hub refused a member or ended the job.
    Failed(String),
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, body) = match self {
            Self::Hello { place, token } => {
                let claim = Claim {
                    rank: U32::new(place.rank as u32),
                    size: U32::new(place.size as u32),
                };
                (HELLO, &[claim.as_bytes(), token].concat()[..])
            }
            Self::Ready => (READY, &[][..]),
            Self::Data(bytes) => (DATA, &bytes[..]),
            Self::GiveUp => (GIVE_UP, &[][..]),
            Self::TimedOut(text) => (TIMED_OUT, text.as_bytes()),
            Self::Failed(text) => (FAILED, text.as_bytes()),
        };
        let header = Header {
            magic: MAGIC,
            kind,
            len: U32::new(body.len() as u32),
        };
        [header.as_bytes(), body].concat()
    }

    pub fn parse(bytes: &[u8]) -> io::Result<Option<(Self, usize)>> {
        let foreign = || malformed("it does not speak this version of Tautline's rendezvous");
        if !bytes.iter().zip(MAGIC).all(|(byte, magic)| *byte == magic) {
            return Err(foreign());
        }
        let Ok((header, rest)) = Header::ref_from_prefix(bytes) else {
            return Ok(None);
        };
        let len = header.len.get() as usize;
        if len > MAX_GATHER_LEN {
            return Err(foreign());
        }
        let Some(body) = rest.get(..len) else {
            return Ok(None);
        };
        let text = || String::from_utf8_lossy(body).replace(char::is_control, " ");
        let frame = match header.kind {
            HELLO => {
                let (claim, token) = Claim::ref_from_prefix(body).map_err(|_| foreign())?;
                let place = Place::new(claim.rank.get() as usize, claim.size.get() as usize);
                Self::Hello {
                    place: place.map_err(|_| foreign())?,
                    token: token.to_vec(),
                }
            }
            READY => Self::Ready,
            DATA => Self::Data(body.to_vec()),
            GIVE_UP => Self::GiveUp,
            TIMED_OUT => Self::TimedOut(text()),
            FAILED => Self::Failed(text()),
            _ => return Err(foreign()),
        };
        Ok(Some((frame, size_of::<Header>() + len)))
    }
}

pub(super) const MAX_TOKEN_LEN: usize = 1024;
