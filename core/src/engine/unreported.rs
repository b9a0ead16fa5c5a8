//! Failures that nobody waited for, kept for the next flush.

#![forbid(unsafe_code)]

use foldhash::HashMap;

use crate::{Error, Peer, Result};

/// Up to this many are kept without a look at whether their peers can still be named.
const UNSWEPT: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct Unreported {
    /// Each peer's first, with its place among all of them.
    failures: HashMap<Peer, (u64, Error)>,
    count: u64,
    left_by_sweep: usize,
}

impl Unreported {
    #[cold]
    pub(super) fn keep(&mut self, peer: Peer, error: Error, is_stale: impl FnMut(Peer) -> bool) {
        self.count += 1;
        self.failures.entry(peer).or_insert((self.count, error));
        if self.failures.len() > UNSWEPT.max(2 * self.left_by_sweep) {
            self.sweep(is_stale);
        }
    }

    /// Only a flush of all peers can ask about those whose handles are stale, and it needs the first.
    fn sweep(&mut self, mut is_stale: impl FnMut(Peer) -> bool) {
        let stale = self.failures.extract_if(|peer, _| is_stale(*peer));
        let first = stale.min_by_key(|(_, (place, _))| *place);
        self.failures.extend(first);
        self.left_by_sweep = self.failures.len();
    }

    /// Forgets one peer's failure or all, and gives the first.
    pub fn take(&mut self, of: Option<Peer>) -> Result<()> {
        let first = match of {
            Some(peer) => self.failures.remove(&peer),
            None => (std::mem::take(self).failures.into_values()).min_by_key(|(place, _)| *place),
        };
        first.map_or(Ok(()), |(_, error)| Err(error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(number: u32) -> Peer {
        Peer {
            number,
            ..Peer::ANY
        }
    }

    #[test]
    fn no_flush_succeeds_because_many_peers_have_failed() {
        let (mut unreported, is_stale) = (Unreported::default(), |it: Peer| it.number >= 3000);
        for number in 0..100_000 {
            let error = match number {
                3000 => Error::Withdrawn,
                _ => Error::Busy,
            };
            unreported.keep(peer(number), error, is_stale);
        }
        assert!(unreported.failures.len() < 6100);
        for number in 0..3000 {
            let mut take = || unreported.take(Some(peer(number)));
            assert!(take().is_err() && take().is_ok(), "{number}");
        }
        assert!(matches!(unreported.take(None), Err(Error::Withdrawn)));
        assert!(unreported.take(None).is_ok());
    }
}
