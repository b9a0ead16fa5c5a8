//! The type whose methods the files beside it hold.

#![forbid(unsafe_code)]

use std::time::Duration;

use tautline_transport::os::Clock;
use tautline_transport::{Address, Mr, Transport};

use super::links::{Link, Member};
use super::table::Table;

/// An endpoint's network links as one.
///
/// A peer on another host gets a session, if both addresses have [`Mark::Multipath`](tautline_transport::Mark). That finds
/// the paths that work, stripes long transfers over them, and outlasts their failures. Any other peer gets
/// one connection on the first link that reaches it.
#[derive(Debug)]
pub struct Multipath<L: Transport> {
    pub(super) links: Vec<Link<L>>,
    pub(super) table: Table,
    pub(super) silence: Duration,
    pub(super) tending: Vec<usize>,
    pub(super) checked_at: Duration,
    /// When a session's timer next runs out.
    pub(super) due: Option<Duration>,
    /// Second registrations of long messages, each with the link and the handle of the first.
    pub(super) aliases: Vec<((u8, usize), Mr)>,
    pub(super) has_warned: bool,
}

impl<L: Transport> Multipath<L> {
    /// Joins links, best first, of the endpoint at `own`. `silence` is its `unreachable_after`.
    pub fn new(members: Vec<Member<L>>, own: Address, silence: Duration, clock: Clock) -> Self {
        let links = Link::all(members, &own);
        Self {
            table: Table::new(
                own,
                clock,
                links.iter().map(|link| link.has_sockets).collect(),
            ),
            links,
            silence,
            tending: Vec::new(),
            checked_at: Duration::ZERO,
            due: None,
            aliases: Vec::new(),
            has_warned: false,
        }
    }
}
