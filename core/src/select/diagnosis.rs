//! Decides whether an outcome is an error or deserves a warning, and words it.

use tautline_transport::Caps;

use super::field::{Field, Roles};
use super::judge::{BETA_REMEDY, REACH};
use super::report::{Candidate, Choice, Verdict};

impl Field<'_> {
    /// The providers that the list admits and that could reach other hosts.
    fn networks(&self) -> impl Iterator<Item = usize> {
        self.all().filter(|&i| {
            self.at(i).verdict != Verdict::Excluded
                && self.at(i).spec.caps.contains(Caps::REMOTE_COMM)
        })
    }

    fn wants_only_this_host(&self) -> bool {
        self.request.required.intersection(REACH) == Caps::LOCAL_COMM
    }

    pub fn failure(&self, roles: Roles, nic_named: bool) -> Option<String> {
        let required = self.request.required;
        let insists = self.pinned || required.contains(Caps::KERNEL_BYPASS);
        let blocked = self.networks().any(|i| self.judged[i].blocked);
        let needs_network = required.contains(Caps::REMOTE_COMM)
            || (nic_named && self.networks().next().is_some())
            || (insists && blocked && !self.wants_only_this_host());
        let no_local = roles.local.is_none()
            && (required.contains(Caps::LOCAL_COMM) || roles.remote.is_none());
        if !no_local && (roles.remote.is_some() || !needs_network) {
            return None;
        }

        let mut message = String::from("no provider matches");
        if !required.is_empty() {
            message += &format!(" (required: {required})");
        }
        if let Some(device) = &self.request.device {
            message += &format!(" on {}", device.text);
        }
        let admitted = || {
            self.all()
                .filter(|&i| self.at(i).verdict != Verdict::Excluded)
        };
        let telling = admitted().filter(|&i| self.pinned || self.judged[i].blocked);
        let mut causes = self.causes(telling.filter(|&i| self.at(i).verdict != Verdict::Usable));
        if admitted().next().is_none() {
            causes.push("every provider is excluded".into());
        } else if needs_network && self.networks().next().is_none() {
            causes.push("the listed providers reach only this host".into());
        }
        if let Some(beta) = self.all().find(|&i| self.at(i).verdict == Verdict::Beta) {
            let name = self.at(beta).spec.name;
            causes.push(format!("{name} could serve, but is beta: {BETA_REMEDY}"));
        }
        if !causes.is_empty() {
            message += &format!(": {}", causes.join("; "));
        }
        Some(message)
    }

    /// Each distinct reason once, under the first provider that has it.
    fn causes(&self, providers: impl Iterator<Item = usize>) -> Vec<String> {
        let mut seen = Vec::new();
        let first = providers.filter(|&i| {
            let reason = &self.at(i).reason;
            let new = !seen.contains(&reason);
            seen.push(reason);
            new
        });
        let cause = |i| {
            let Candidate {
                spec,
                reason,
                verdict,
                ..
            } = self.at(i);
            match verdict {
                // What the environment lacks is often why opening failed.
                Verdict::Failed => format!("{}: {}", spec.name, self.with_notes(i, reason)),
                _ => format!("{}: {reason}", spec.name),
            }
        };
        first.map(cause).collect()
    }

    pub fn warnings(&self, roles: Roles) -> Vec<String> {
        let blocked = || self.all().filter(|&i| self.judged[i].blocked);
        let is_network = |i: usize| self.at(i).spec.caps.contains(Caps::REMOTE_COMM);
        let beats = |i, winner: Option<usize>| winner.is_none_or(|w| self.rank(i) < self.rank(w));
        let mut warnings = Vec::new();
        let mut warn = |what: String, causes: Vec<String>| {
            if !causes.is_empty() {
                warnings.push(format!("{what}: {}", causes.join("; ")));
            }
        };
        let slower = |peers, choice: Option<Choice>| match choice {
            Some(choice) => format!("peers on {peers} use {choice}, as a faster path is unusable"),
            None => format!("peers on {peers} cannot be reached"),
        };

        // A program built without shared memory has no use for a reminder at each start.
        let local =
            blocked().filter(|&i| !is_network(i) && self.at(i).verdict != Verdict::NotBuilt);
        let causes = self.causes(local.filter(|&i| beats(i, roles.local)));
        warn(slower("this host", self.choice(roles.local)), causes);

        let causes = match roles.remote {
            Some(remote) => {
                let mut causes =
                    self.causes(blocked().filter(|&i| is_network(i) && beats(i, roles.remote)));
                causes.extend(self.judged[remote].degraded.clone());
                causes
            }
            None if self.wants_only_this_host() => Vec::new(),
            None => self.causes(self.networks().filter(|&i| match self.at(i).verdict {
                _ if self.pinned => true,
                Verdict::NotBuilt => false,
                Verdict::Beta => true,
                _ => self.at(i).spec.select.fallback || self.judged[i].blocked,
            })),
        };
        warn(slower("other hosts", self.choice(roles.remote)), causes);

        if let (Some(remote), None) = (roles.remote, roles.fallback) {
            let failed = self
                .all()
                .filter(|&i| self.at(i).verdict == Verdict::Failed);
            let causes = self.causes(
                failed.filter(|&i| self.at(i).spec.select.fallback && !beats(i, roles.remote)),
            );
            warn(
                format!(
                    "peers without {} cannot be reached",
                    self.at(remote).spec.name
                ),
                causes,
            );
        }
        warnings
    }
}
