//! Ranks the providers that could serve, and gives each role to the best.

use std::cmp::Reverse;

use tautline_transport::Caps;

use super::judge::{Judged, REACH};
use super::report::{Candidate, Choice, Verdict};
use super::request::Request;

/// Indices into the field.
#[derive(Clone, Copy, Default)]
pub(super) struct Roles {
    pub local: Option<usize>,
    pub remote: Option<usize>,
    pub fallback: Option<usize>,
}

/// Every provider, judged, in order of preference.
pub(super) struct Field<'a> {
    pub judged: Vec<Judged>,
    pub request: &'a Request,
    /// Whether the user named the providers to use.
    pub pinned: bool,
    /// Whether their order is the user's, not the built-in one.
    pub as_listed: bool,
}

impl Field<'_> {
    pub fn all(&self) -> impl Iterator<Item = usize> + use<> {
        0..self.judged.len()
    }

    pub fn at(&self, index: usize) -> &Candidate {
        &self.judged[index].candidate
    }

    fn has(&self, index: usize, caps: Caps) -> bool {
        self.at(index).caps.contains(caps)
    }

    fn preferred_of(&self, index: usize) -> Caps {
        let preferred = self.request.preferred.difference(REACH);
        preferred.intersection(self.at(index).caps)
    }

    /// Lower is better.
    pub fn rank(&self, index: usize) -> impl Ord + use<> {
        (Reverse(self.preferred_of(index).iter().count()), index)
    }

    fn best(&self, fits: impl Fn(usize) -> bool) -> Option<usize> {
        let usable = self
            .all()
            .filter(|&i| self.at(i).verdict == Verdict::Usable);
        usable.filter(|&i| fits(i)).min_by_key(|&i| self.rank(i))
    }

    pub fn roles(&self) -> Roles {
        let remote = self.best(|i| self.has(i, Caps::REMOTE_COMM));
        let is_fallback = |i| self.at(i).spec.select.fallback;
        let fallback = self.best(|i| is_fallback(i) && self.has(i, Caps::REMOTE_COMM));
        // An endpoint holds no network provider but those two.
        let local = self.best(|i| {
            let held = !self.has(i, Caps::REMOTE_COMM) || [remote, fallback].contains(&Some(i));
            held && self.has(i, Caps::LOCAL_COMM)
        });
        Roles {
            local,
            remote,
            fallback: fallback.filter(|_| fallback != remote),
        }
    }

    pub fn choice(&self, role: Option<usize>) -> Option<Choice> {
        let Candidate { spec, device, .. } = self.at(role?);
        Some(Choice {
            spec: *spec,
            device: device.clone()?,
        })
    }

    pub fn dropped(&self, roles: Roles) -> Caps {
        let mut dropped = Caps::NONE;
        if roles.local.or(roles.remote).is_none() {
            return dropped;
        }
        for (role, reach) in [
            (roles.local, Caps::LOCAL_COMM),
            (roles.remote, Caps::REMOTE_COMM),
        ] {
            let lacking = |i| {
                self.request
                    .preferred
                    .difference(REACH)
                    .difference(self.at(i).caps)
            };
            dropped |= role.map_or(self.request.preferred.intersection(reach), lacking);
        }
        dropped
    }

    /// A candidate with its final verdict.
    pub fn candidate(&self, index: usize, roles: Roles) -> Candidate {
        let mut candidate = self.at(index).clone();
        if candidate.verdict == Verdict::Usable {
            (candidate.verdict, candidate.reason) = self.standing(index, roles);
        }
        candidate.reason = self.with_notes(index, &candidate.reason);
        candidate
    }

    fn standing(&self, index: usize, roles: Roles) -> (Verdict, String) {
        let holds = |role| role == Some(index);
        let selected = |peers| (Verdict::Selected, format!("best for peers on {peers}"));
        let name = |i: usize| self.at(i).spec.name;
        let is_network = self.has(index, Caps::REMOTE_COMM);
        let rival = if is_network {
            roles.remote
        } else {
            roles.local
        };
        match (holds(roles.local), holds(roles.remote), rival) {
            (true, true, _) => selected("this host and others"),
            (true, false, _) => selected("this host"),
            (false, true, _) => selected("other hosts"),
            (_, _, Some(rival)) if holds(roles.fallback) => {
                let why = self.why_behind(index, rival);
                (
                    Verdict::Fallback,
                    format!("for peers without {}; {why}", name(rival)),
                )
            }
            (_, _, Some(rival)) => (Verdict::Usable, self.why_behind(index, rival)),
            _ if !is_network && self.request.required.contains(Caps::REMOTE_COMM) => {
                (Verdict::Lacking, "lacks remote_comm".into())
            }
            _ => (Verdict::Usable, "cannot meet the request alone".into()),
        }
    }

    fn why_behind(&self, index: usize, rival: usize) -> String {
        let (own, other) = (&self.at(index).spec, &self.at(rival).spec);
        if index < rival {
            let lacking = self
                .preferred_of(rival)
                .difference(self.preferred_of(index));
            format!("lacks the preferred {lacking}, which {} has", other.name)
        } else if self.as_listed {
            format!("listed after {}", other.name)
        } else {
            format!(
                "priority {} is below {}'s {}",
                own.priority, other.name, other.priority
            )
        }
    }

    pub fn with_notes(&self, index: usize, reason: &str) -> String {
        let notes = self.judged[index].notes.iter().map(String::as_str);
        [reason]
            .into_iter()
            .chain(notes)
            .collect::<Vec<_>>()
            .join("; ")
    }
}
