//! Address vectors. A map is a table too, since a program may not look into its values.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;

use foldhash::HashMap;
use tautline::{Address, Peer};
use tautline_abi::libfabric::*;

use super::Domain;
use crate::name::Name;
use crate::status::Status;

#[derive(Default)]
pub struct Vector {
    names: Vec<Option<Name>>,
    /// A table fills its lowest free index first.
    free: BTreeSet<usize>,
    by_address: HashMap<Address, fi_addr_t>,
}

impl Vector {
    pub fn insert(&mut self, name: Name) -> fi_addr_t {
        let index = self.free.pop_first().unwrap_or_else(|| {
            self.names.push(None);
            self.names.len() - 1
        });
        self.set(index as fi_addr_t, name);
        index as fi_addr_t
    }

    /// Replaces an entry that exists.
    pub(super) fn set(&mut self, at: fi_addr_t, name: Name) {
        self.names[at as usize] = Some(name);
        if let Name::Endpoint(address) = name {
            self.by_address.insert(address, at);
        }
    }

    pub fn get(&self, at: fi_addr_t) -> Status<Name> {
        self.names
            .get(at as usize)
            .copied()
            .flatten()
            .ok_or(FI_EINVAL)
    }
}

impl Domain {
    pub fn remove_address(&mut self, index: usize, at: fi_addr_t) -> Status {
        let vector = &mut self.vectors[index];
        if let Name::Endpoint(address) = vector.get(at)?
            && vector.by_address.get(&address) == Some(&at)
        {
            vector.by_address.remove(&address);
        }
        vector.names[at as usize] = None;
        vector.free.insert(at as usize);
        for (_, endpoint) in &mut self.endpoints {
            endpoint.forget_address(index, at);
        }
        Ok(())
    }

    /// A peer's place in its endpoint's address vector.
    pub fn source(&mut self, (endpoint, peer): (u32, Peer)) -> Option<fi_addr_t> {
        let session = self.session(endpoint as usize).ok()?;
        let address = session.engine.address_of(peer)?;
        let vector = &session.vectors[session.books.vector?];
        vector.by_address.get(&address).copied()
    }
}
