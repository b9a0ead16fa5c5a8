//! The way to one peer.

use super::flows::Place;

/// The flow of a path to a stranger.
pub(super) const NO_FLOW: usize = usize::MAX;

/// The way to an endpoint.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Path {
    pub(super) place: Place,
    pub(super) flow: usize,
}

impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        self.place == other.place
    }
}
