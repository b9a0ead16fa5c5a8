//! The way to one peer.

use std::net::SocketAddr;

use tautline_transport::datagram::MIN_BODY;

/// The way to a peer. Paths to one socket address are equal.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Path {
    pub(crate) to: SocketAddr,
    /// The longest body that crossed it whole when it was made.
    pub(super) max_body: usize,
    /// The same, as last measured.
    pub(crate) fits: usize,
    /// The count of "too big" reports at that time.
    pub(super) measured_at: u32,
}

impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        (self.to.ip(), self.to.port()) == (other.to.ip(), other.to.port())
    }
}

impl From<SocketAddr> for Path {
    /// A path for the shortest packets only.
    fn from(to: SocketAddr) -> Self {
        Self {
            to,
            max_body: MIN_BODY,
            fits: MIN_BODY,
            measured_at: 0,
        }
    }
}
