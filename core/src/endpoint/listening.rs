//! The listening side of the exchange of addresses that `dial` begins.

#![forbid(unsafe_code)]

use std::time::Duration;

use subtle::ConstantTimeEq;
use tautline_transport::connection::{Hello, Step};
use tautline_transport::os::{Listener, Verdict};
use tautline_transport::{Address, Sink, Transport};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::engine::State;
use crate::{Error, Result};

pub(super) const MAGIC: [u8; 8] = *b"tautline";

#[derive(Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct DialRequest {
    pub(super) magic: [u8; 8],
    pub(super) token_len: u8,
    pub(super) token: [u8; 255],
}

impl DialRequest {
    /// A token read from a file or a variable often ends in a line break.
    pub(super) fn new(token: Option<&str>) -> Result<Self> {
        let token = token
            .unwrap_or("")
            .trim_start_matches('\u{feff}')
            .trim()
            .as_bytes();
        let mut request = Self {
            magic: MAGIC,
            ..Self::new_zeroed()
        };
        let room = request.token.get_mut(..token.len());
        room.ok_or(Error::Invalid("a token may have 255 bytes at most"))?
            .copy_from_slice(token);
        request.token_len = token.len() as u8;
        Ok(request)
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Answer {
    pub(super) magic: [u8; 8],
    pub(super) admitted: u8,
    pub(super) address: [u8; Address::SIZE],
}

#[derive(Debug)]
pub(super) struct Server {
    pub(super) listener: Listener,
    pub(super) expected: DialRequest,
    /// Callers that no link would take.
    pub(super) strangers: u64,
}

impl Server {
    pub fn rejected(&self) -> u64 {
        self.listener.rejected() + self.strangers
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.listener.retry_after()
    }

    /// Tells callers the address. One that has it already brings its traffic, since this port may be the
    /// only one that it can reach, and goes to `link`.
    pub fn answer(&mut self, now: Duration, state: &mut State, link: &mut impl Transport) {
        let (expected, address) = (&self.expected, state.peers.own_address().to_bytes());
        let (accepted, short) = self.listener.answer(now, |socket, heard| {
            // A hello is the shorter, and frames follow it at once.
            let is_whole = socket.gather(heard, Hello::SIZE);
            if heard.first() == Some(&(Step::Request as u8)) {
                return match (is_whole, Hello::read_from_bytes(heard)) {
                    (_, Ok(request)) => Verdict::Accept(Some(request)),
                    (Ok(_), _) => Verdict::Wait,
                    (Err(_), _) => Verdict::Reject,
                };
            } else if heard.len() < Hello::SIZE
                && is_whole.is_ok()
                && MAGIC.iter().zip(&*heard).all(|(a, b)| a == b)
            {
                return Verdict::Wait;
            }
            match socket.gather(heard, size_of::<DialRequest>()) {
                Ok(_) if !heard.iter().zip(MAGIC).all(|(got, wanted)| *got == wanted) => {
                    return Verdict::Reject;
                }
                Ok(true) => {}
                Ok(false) => return Verdict::Wait,
                Err(_) => return Verdict::Reject,
            }
            let admitted = expected.token_len == 0 || bool::from(heard.ct_eq(expected.as_bytes()));
            let address = if admitted {
                address
            } else {
                [0; Address::SIZE]
            };
            let _ = socket.send(
                Answer {
                    magic: MAGIC,
                    admitted: admitted.into(),
                    address,
                }
                .as_bytes(),
            );
            if admitted {
                Verdict::Accept(None)
            } else {
                Verdict::Reject
            }
        });
        for (socket, request) in accepted {
            self.strangers +=
                u64::from(request.is_some_and(|request| link.adopt(socket, &request).is_some()));
        }
        if let Some(why) = short {
            state.out_of_resources(why);
        }
    }
}
