//! The memory that this process has opened to others.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;

use slab::Slab;
use tautline_transport::RemoteKey;
use tautline_transport::os::Socket;
use zerocopy::FromZeros;

use super::mapping;
use super::tables::{Grants, SLOTS, Table, Uses};
use super::wire::{self, Answer, Question};
use crate::buffer::DeviceBuffer;
use crate::driver::{Error, Result, lock};

#[derive(Debug, Default)]
struct State {
    /// Each grant's memory, which is kept for as long as an importer may be copying.
    slots: Slab<(u64, DeviceBuffer)>,
    /// The slots that wait only for that.
    draining: Vec<u32>,
    importers: Slab<Uses>,
}

impl State {
    fn is_in_use(&self, slot: u32) -> bool {
        self.importers.iter().any(|(_, uses)| uses.has_any(slot))
    }
}

/// An owner of memory may take locks of its own when it is dropped, so none is dropped under ours.
#[derive(Debug)]
pub(super) struct Exports {
    name: u64,
    grants: Grants,
    file: OwnedFd,
    state: Mutex<State>,
}

impl Exports {
    pub fn new(name: u64) -> Result<Self> {
        let (table, file) = Table::new()?;
        Ok(Self {
            name,
            grants: Grants(table),
            file,
            state: Mutex::default(),
        })
    }

    pub fn name(&self) -> u64 {
        self.name
    }

    pub fn grant(&'static self, buffer: &DeviceBuffer) -> Result<Grant> {
        let identity = buffer.allocation().map_or(0, |it| it.identity);
        let (token, mut state) = (tautline_transport::random() | 1, lock(&self.state));
        if state.slots.len() == SLOTS {
            return Err(Error::new(format!(
                "{SLOTS} GPU windows and messages are open already; register fewer, larger ones"
            )));
        }
        let slot = state.slots.insert((token, buffer.clone())) as u32;
        self.grants.open(slot, token, identity);
        Ok(Grant {
            exports: self,
            key: RemoteKey {
                nic: 0,
                index: slot,
                key: token,
                address: buffer.address(),
                extra: [self.name, RemoteKey::BY_DEVICE],
            },
        })
    }

    /// Greets an importer, and numbers it.
    pub fn admit(&self, socket: &Socket) -> Option<usize> {
        socket.process_of_same_user().ok()?;
        let (table, file) = Table::new().ok()?;
        let number = lock(&self.state).importers.insert(Uses(table));
        let _ = wire::say(socket, &wire::GREETING, &[self.file.as_fd(), file.as_fd()]);
        Some(number)
    }

    pub fn dismiss(&self, importer: usize) {
        lock(&self.state).importers.remove(importer);
    }

    pub fn answer(&self, question: Question) -> (Answer, Option<OwnedFd>) {
        let found = lock(&self.state).slots.get(question.slot as usize).cloned();
        let found = found.filter(|(token, _)| *token == question.token);
        match found.as_ref().and_then(|(_, buffer)| buffer.allocation()) {
            Some(all) => mapping::export(all, question.offset)
                .unwrap_or_else(|why| (Answer::failed(&why.0), None)),
            None => (Answer::new_zeroed(), None),
        }
    }

    /// Lets go of the memory that importers have finished with.
    pub fn drain(&self) {
        let mut state = lock(&self.state);
        let (busy, idle): (Vec<_>, _) = state
            .draining
            .iter()
            .partition(|slot| state.is_in_use(**slot));
        state.draining = busy;
        let freed = Vec::from_iter(
            idle.into_iter()
                .map(|slot| state.slots.remove(slot as usize)),
        );
        drop(state);
        drop(freed);
    }
}

/// Permission for other processes to copy to and from a buffer. Once it is dropped, none begins to.
#[derive(Debug)]
pub struct Grant {
    exports: &'static Exports,
    key: RemoteKey,
}

impl Grant {
    /// What they need.
    pub fn key(&self) -> RemoteKey {
        self.key
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let slot = self.key.index;
        self.exports.grants.close(slot);
        let mut state = lock(&self.exports.state);
        if state.is_in_use(slot) {
            return state.draining.push(slot);
        }
        let freed = state.slots.remove(slot as usize);
        drop(state);
        drop(freed);
    }
}
