//! The memory that unreceived messages may take, and each peer's share of it as credit.

#![forbid(unsafe_code)]

use super::wire::{FIRST_CREDIT, MESSAGE_COST};

/// What a peer is granted on contact, while memory is plentiful.
const GENEROUS: usize = 8 << 20;
/// Credit goes back in this many parts of the whole.
const RETURNS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub total: usize,
    pub per_peer: usize,
    /// Whether a peer may have more than its share if that ends a deadlock.
    pub stretches: bool,
}

/// The credit that one peer has been given, wherever that is now.
#[derive(Debug)]
pub(super) struct Allowance {
    pub whole: usize,
    /// How much of it the peer's unexpected messages tie up.
    pub used: usize,
    /// Credit to give back, and how much of it is worth a frame.
    pub owed: usize,
    pub threshold: usize,
}

impl Default for Allowance {
    fn default() -> Self {
        Self {
            whole: FIRST_CREDIT,
            used: 0,
            owed: 0,
            threshold: FIRST_CREDIT / RETURNS,
        }
    }
}

impl Allowance {
    /// Adds to the credit that goes back. True if that is now worth a frame.
    #[inline(always)]
    pub fn owe(&mut self, cost: usize) -> bool {
        self.owed += cost;
        self.owed >= self.threshold
    }

    fn set(&mut self, whole: usize) {
        (self.whole, self.threshold) = (whole, whole / RETURNS);
    }
}

#[derive(Debug)]
pub(super) struct Budget {
    pub limits: Limits,
    /// The size of all unreceived messages,
    pub held: usize,
    /// and the part of it that no allowance covers.
    pub uncovered: usize,
    /// Allowances, beyond the first credit of each.
    granted: usize,
    peers: usize,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            held: 0,
            uncovered: 0,
            granted: 0,
            peers: 0,
        }
    }

    /// Most of a crowd never uses its first credit, so that may not take everything.
    fn committed(&self) -> usize {
        let first = (self.peers * FIRST_CREDIT).min(self.limits.total / 4 * 3);
        first + self.granted + self.uncovered
    }

    /// To end a deadlock, it also counts on first credit, and on a little of what has been granted.
    fn spare(&self, is_urgent: bool) -> usize {
        let total = self.limits.total;
        let committed = match is_urgent {
            true => (self.granted + self.uncovered).saturating_sub(total / 8),
            false => self.committed(),
        };
        total.saturating_sub(committed.max(self.held))
    }

    /// Counts a new peer, and gives what it gets beyond its first credit.
    pub fn welcome(&mut self, allowance: &mut Allowance) -> usize {
        self.peers += 1;
        let Limits {
            total, per_peer, ..
        } = self.limits;
        match self.committed() < total / 8 {
            true => self.raise(allowance, per_peer.min(GENEROUS).min(total / 16), false),
            false => 0,
        }
    }

    pub fn dismiss(&mut self, allowance: &Allowance) {
        self.peers -= 1;
        self.granted -= allowance.whole - FIRST_CREDIT;
    }

    /// Doubles an allowance as far as the limits let it, and gives the credit that this adds.
    pub fn widen(&mut self, allowance: &mut Allowance, stretches: bool) -> usize {
        self.raise(
            allowance,
            self.share(stretches).min(2 * allowance.whole),
            stretches,
        )
    }

    fn share(&self, stretches: bool) -> usize {
        match stretches && self.limits.stretches {
            true => self.limits.total,
            false => self.limits.per_peer,
        }
    }

    fn raise(&mut self, allowance: &mut Allowance, to: usize, is_urgent: bool) -> usize {
        let more = to
            .saturating_sub(allowance.whole)
            .min(self.spare(is_urgent));
        self.granted += more;
        allowance.set(allowance.whole + more);
        more
    }

    /// Takes the credit that is owed. Some is kept back if the peer has more than it needs and others
    /// may want it.
    pub fn settle(&mut self, allowance: &mut Allowance) -> usize {
        let least = match self.committed() > self.limits.total / 2 {
            true => FIRST_CREDIT,
            false => self.limits.per_peer,
        };
        let needless = allowance
            .whole
            .saturating_sub(least.max(4 * allowance.used));
        let kept = needless.min(allowance.owed);
        self.granted -= kept;
        allowance.set(allowance.whole - kept);
        std::mem::take(&mut allowance.owed) - kept
    }

    /// Whether there is room for a long message that no credit covers.
    pub fn has_room_for(&self, len: usize) -> bool {
        len <= self.spare(true)
    }

    /// The same, for a peer that has `held` bytes here already.
    pub fn has_share_for(&self, held: usize, len: usize, stretches: bool) -> bool {
        self.has_room_for(len) && held + len <= self.share(stretches)
    }

    /// How many messages a peer may lately have had credit for.
    pub fn most_messages(&self, allowance: &Allowance) -> usize {
        allowance.whole.max(self.limits.per_peer) / MESSAGE_COST
    }

    /// Past the limit there is still some room, or those who filled it would keep everyone else out.
    pub fn admits_peers(&self) -> bool {
        self.held <= self.limits.total + self.limits.total / 16
    }

    /// Only thousands of peers that all spend their first credit can bring it to this.
    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.held > self.limits.total + self.limits.total / 7
    }
}
