//! What the plug-in keeps for an endpoint, beside the engine's own.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use tautline::{Claim, Filter, Peer};

use super::atomic_order::Lanes;
use super::dialling::Dialling;
use super::outputs::Outlet;
use super::pending::Pendings;
use super::pools::Untagged;
use super::region::Tally;
use crate::dialect::Dialect;

/// What libfabric keeps for an endpoint beside the engine's own state.
#[derive(Default)]
pub struct Books {
    pub(super) index: u32,
    pub(super) caps: u64,
    pub(super) dialect: Dialect,
    pub transmit_flags: u64,
    pub receive_flags: u64,
    pub min_multi_recv: usize,
    /// By [`OpClass`].
    pub(super) outlets: [Outlet; 4],
    pub(super) vector: Option<usize>,
    /// The engine's handles, by address, once they have been used.
    pub(super) peers: Vec<Option<Peer>>,
    pub(super) pending: Pendings,
    /// How many of those hold a copy of the program's buffer.
    pub(super) copies: usize,
    /// Multi-receive buffers and the receives that wait behind them, oldest first.
    pub(super) pools: VecDeque<Untagged>,
    /// Room for the filters of those.
    pub(super) covered: HashSet<Filter>,
    /// By the address of the context that claimed them.
    pub(super) claims: HashMap<usize, Claim>,
    pub(super) lanes: Lanes,
    pub(super) dialling: Dialling,
    /// The counters of peers' reads and of their writes.
    pub(super) remote: [Outlet; 2],
    pub(super) tally: Tally,
}
