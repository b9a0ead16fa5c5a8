//! The ways in which a peer might be reached, and what came of trying each.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::time::Duration;

use tautline_transport::ip::{self, Reach};
use tautline_transport::{Address, Loss, Mark, PROVIDERS, Transport};

use super::links::{Link, MAX_OFFERS, Merit, Nic};

/// One of our links, and one of the peer's addresses.
#[derive(Debug)]
pub(super) struct Path {
    pub link: u8,
    /// It has no other entry.
    pub address: Address,
    /// For people.
    pub name: String,
    pub reach: Reach,
    pub class: u8,
    /// Our end and the peer's, as far as they are known.
    pub nics: [Nic; 2],
    /// Tries since it last answered.
    pub tries: u32,
    pub tried_at: Duration,
    pub has_worked: bool,
    /// How its last lane ended, unless that was in silence.
    pub loss: Option<Loss>,
}

impl Path {
    pub fn merit(&self) -> Merit {
        (
            Reverse(self.class),
            self.nics[0].rate.min(self.nics[1].rate),
        )
    }

    /// What became of it, for an error or a warning.
    pub fn account(&self) -> String {
        let outcome = match &self.loss {
            _ if self.reach == Reach::Own => "this host has the same address",
            Some(loss) => &loss.detail,
            None if self.tries > 0 => "no answer",
            None => "not tried",
        };
        format!("{}: {outcome}", self.name)
    }
}

/// The socket addresses in an address, worded to follow the peer's name.
pub(crate) fn places(address: &Address) -> String {
    let sockets = PROVIDERS.iter().find(|spec| spec.select.fallback);
    let all = sockets.map_or(Vec::new(), |spec| ip::offered(address, spec.wire_id));
    match Vec::from_iter(all.iter().map(ToString::to_string)).join(" or ") {
        none if none.is_empty() => none,
        some => format!(" at {some}"),
    }
}

/// Adds the paths in an address of the peer's, whose end is `theirs`.
pub(super) fn learn<L: Transport>(
    paths: &mut Vec<Path>,
    links: &[Link<L>],
    address: &Address,
    theirs: Nic,
) {
    for (index, link) in (0..)
        .zip(links)
        .filter(|(_, link)| link.link.reaches(address))
    {
        let (spec, mut is_dialled) = (link.spec, address.has_mark(Mark::Dialled));
        let mut add = |entry: &[u8], name, reach, ours| {
            let Some(address) = address.without_links().with_link(spec.wire_id, entry) else {
                return;
            };
            let is_same =
                |path: &Path| path.link == index && path.address.links().eq(address.links());
            match paths.iter().position(is_same) {
                Some(known) if theirs != Nic::UNKNOWN => paths[known].nics[1] = theirs,
                None if paths.len() < 2 * MAX_OFFERS => paths.push(Path {
                    link: index,
                    address,
                    name,
                    reach,
                    class: link.class,
                    nics: [ours, theirs],
                    tries: 0,
                    tried_at: Duration::ZERO,
                    has_worked: false,
                    loss: None,
                }),
                _ => {}
            }
        };
        if !link.has_sockets {
            let entry = address.iface_address(spec.wire_id).unwrap_or_default();
            add(
                entry,
                format!("{} on {}", spec.name, link.device),
                Reach::Routed,
                link.nic(""),
            );
            continue;
        }
        for at in ip::offered(address, spec.wire_id) {
            let (reach, from) = match (Reach::of(at, &link.device), std::mem::take(&mut is_dialled))
            {
                // It is a forwarded port, or the link will explain that loopback leads nowhere.
                ((Reach::Own, _), true) => (Reach::Routed, None),
                ((Reach::Own, _), _)
                    if at.ip().is_loopback()
                        && !address.has_mark(Mark::Dialled)
                        && theirs == Nic::UNKNOWN =>
                {
                    (Reach::Unrouted, None)
                }
                (found, _) => found,
            };
            let ours = from.map_or(Nic::UNKNOWN, |from| link.nic(&ip::carrier(from, false)));
            add(
                &ip::to_iface_address(at),
                format!("{} to {at}", spec.name),
                reach,
                ours,
            );
        }
    }
}
