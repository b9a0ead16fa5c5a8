//! The way to an endpoint.

use std::cell::Cell;

use tautline_transport::Identity;

use super::door::Place;

/// A peer's place in the address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Destination(pub usize);

/// The way to an endpoint.
#[derive(Clone, Debug)]
pub struct Path {
    pub(super) to: Destination,
    pub(super) identity: Identity,
    pub(super) door: Place,
    /// Tells it from other paths to the same endpoint.
    pub(super) number: u64,
    /// Whether the provider must follow the next packet through, so that it fails if the peer is
    /// gone.
    pub(super) is_tested: Cell<bool>,
}

impl Path {
    /// One that only says, in a report, which endpoint is meant.
    pub(super) fn naming(to: Destination, identity: Identity) -> Self {
        Self {
            to,
            identity,
            door: [0; _],
            number: 0,
            is_tested: Cell::new(false),
        }
    }
}

impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        self.identity.id == other.identity.id
    }
}
