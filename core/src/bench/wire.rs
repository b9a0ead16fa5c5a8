//! The calls that rounds are made of.
//!
//! They are raw, since the messages of a window may share a buffer. That is sound because a round
//! collects every operation that it posts, and a round that fails drops the endpoint before anything
//! else can touch or free the memory.

use super::test::Error;
use crate::{Endpoint, Peer, RawBytes, Ticket, Transport};

pub(super) const TAG: u64 = 1;

pub(super) struct Wire<T: Transport> {
    pub endpoint: Endpoint<T>,
    pub peer: Peer,
}

impl<T: Transport> Wire<T> {
    #[inline(always)]
    pub fn send(&mut self, tag: u64, bytes: RawBytes) -> Option<Ticket> {
        // SAFETY: see the module's comment.
        unsafe { self.endpoint.post_send_raw(self.peer, tag, &[bytes]) }
    }

    #[inline(always)]
    pub fn receive(&mut self, tag: u64, into: RawBytes) -> Ticket {
        // SAFETY: see the module's comment.
        unsafe { self.endpoint.post_recv_raw(tag, &[into]) }
    }

    #[inline(always)]
    pub fn wait(&mut self, ticket: Ticket, len: usize) -> Result<(), Error> {
        match self.endpoint.finish(ticket)?.len {
            found if found == len => Ok(()),
            found => Err(wrong_length(found, len)),
        }
    }

    #[inline(always)]
    pub fn send_and_wait(&mut self, bytes: RawBytes) -> Result<(), Error> {
        match self.send(TAG, bytes) {
            Some(ticket) => self.wait(ticket, bytes.len),
            None => Ok(()),
        }
    }
}

#[cold]
fn wrong_length(found: usize, len: usize) -> Error {
    Error::Corrupt(format!("a message of {len} bytes arrived with {found}"))
}
