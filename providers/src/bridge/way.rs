//! The way that the bytes of long messages take, where that is not packets.

use std::time::Duration;

use super::bodies::Bodies;
use super::domain::Domain;
use super::mr_table::MrTable;
use super::path::Path;
use super::side_port::SidePort;
use super::transfers::Transfers;

#[expect(clippy::large_enum_variant, reason = "a link has one")]
pub(super) enum Way {
    Packets,
    Rma(Transfers, MrTable),
    Tagged(Bodies),
}

impl Way {
    /// As a route's mode.
    pub fn describe(&self) -> &'static str {
        match self {
            Self::Packets => "messages",
            Self::Rma(..) => "messages and RMA",
            Self::Tagged(_) => "messages and tagged bodies",
        }
    }

    pub fn side_port(&mut self) -> Option<&mut SidePort> {
        match self {
            Self::Packets => None,
            Self::Rma(transfers, _) => Some(&mut transfers.side),
            Self::Tagged(bodies) => Some(&mut bodies.side),
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        match self {
            Self::Packets => false,
            Self::Rma(transfers, _) => transfers.is_busy(),
            Self::Tagged(bodies) => bodies.is_busy(),
        }
    }

    pub fn forget(&mut self, path: &Path) {
        match self {
            Self::Packets => {}
            Self::Rma(transfers, _) => transfers.forget(path),
            Self::Tagged(bodies) => bodies.forget(path),
        }
    }

    pub fn tick(&mut self, domain: &Domain, now: Duration) {
        match self {
            Self::Packets => {}
            Self::Rma(transfers, mr_table) => {
                transfers.tick(domain, now);
                mr_table.tidy(now);
            }
            Self::Tagged(bodies) => bodies.tick(domain, now),
        }
    }
}
