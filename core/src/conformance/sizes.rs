//! The message sizes at which a provider or the engine changes what it does.

use std::collections::BTreeSet;

use crate::Route;

/// Every size up to here is tried, as providers inline short messages in many ways.
const DENSE: usize = 300;
/// Longer limits are left out, to bound the time and the memory.
const MAX_BOUNDARY: usize = 4 << 20;
const MAX_QUICK_BOUNDARY: usize = 256 << 10;

#[derive(Clone, Debug)]
pub(super) struct Sizes {
    /// Each boundary, and one byte either side of it.
    pub all: Vec<usize>,
    /// The ends of each protocol's range.
    pub few: Vec<usize>,
    /// A size that waits for its receive.
    pub long: usize,
}

/// The limits of a route, for [`Sizes::new`].
pub(super) fn limits(route: &Route, link: &tautline_transport::Route) -> Vec<usize> {
    let of_route = [
        route.max_try_send,
        route.max_eager,
        link.max_frame,
        link.max_stream_frame,
        link.max_stream_frame.saturating_mul(2),
        link.max_copy,
    ];
    let of_spec = link.spec.limits.iter().map(|(_, limit)| *limit);
    of_route.into_iter().chain(of_spec).collect()
}

impl Sizes {
    /// Leaves out the boundaries that a quick run does.
    pub fn shorten(&mut self) {
        self.all
            .retain(|&size| size <= MAX_QUICK_BOUNDARY + 1 || size.abs_diff(self.long - 1) <= 1);
    }

    /// Takes the [`limits`] of both sides, each of which begins with those of its protocols.
    pub fn new(sides: [&[usize]; 2], quick: bool) -> Self {
        let (max, dense) = match quick {
            true => (MAX_QUICK_BOUNDARY, DENSE / 4),
            false => (MAX_BOUNDARY, DENSE),
        };
        let protocols = sides.iter().flat_map(|limits| limits.iter().take(2));
        let long = protocols
            .clone()
            .max()
            .map_or(0, |&limit| limit.min(MAX_BOUNDARY))
            + 1;
        let edges = protocols.flat_map(|&limit| [limit.min(max), limit.min(max) + 1]);
        let few = Vec::from_iter(BTreeSet::from_iter(edges.chain([0, 1, 200])));
        let powers = (8..=16).map(|log| 1 << log);
        let boundaries = sides.concat().into_iter().chain(powers).chain([1 << 20]);
        let near = boundaries
            .filter(|limit| (1..=max).contains(limit) || limit + 1 == long)
            .flat_map(|limit| limit - 1..=limit + 1);
        Self {
            all: Vec::from_iter(BTreeSet::from_iter(near.chain(0..=dense))),
            long,
            few,
        }
    }
}
