//! Address vectors. A map is a table too, since a program may not look into its values.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;

use foldhash::HashMap;
use tautline::Address;
use tautline_abi::libfabric::*;

use crate::name::Name;
use crate::status::Status;

#[derive(Default)]
pub struct Vector {
    pub(super) names: Vec<Option<Name>>,
    /// A table fills its lowest free index first.
    pub(super) free: BTreeSet<usize>,
    pub(super) by_address: HashMap<Address, fi_addr_t>,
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
