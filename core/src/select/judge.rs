//! Judges each provider by itself: could it serve this request on this host?

use std::collections::BTreeMap;

use tautline_transport::{Caps, Device, Spec, Status, Variable};

use super::inventory::{Backing, Inventory, Port};
use super::list::Admission;
use super::report::{Candidate, Verdict};
use super::request::Request;
use super::scope::Scope;
use tautline_transport::os::parse_switch;

/// An endpoint meets these with its providers together, so neither is asked of each.
pub(super) const REACH: Caps = Caps::LOCAL_COMM.union(Caps::REMOTE_COMM);

pub(super) const BETA_REMEDY: &str =
    "name it with -p, or pass --allow-beta (TAUTLINE_ALLOW_BETA=1)";

/// What opening a provider gave, by its name.
pub(super) type Probes = BTreeMap<&'static str, Probe>;

pub(super) struct Probe {
    /// What it offers, or else the first failure.
    pub outcome: Result<Caps, String>,
    /// The devices that it did not open on, and why.
    failures: Vec<(Device, String)>,
}

impl Probe {
    pub fn new() -> Self {
        Self {
            outcome: Ok(Caps::NONE),
            failures: Vec::new(),
        }
    }

    pub fn note(&mut self, device: &Device, outcome: Result<Caps, String>) {
        self.failures
            .extend(outcome.clone().err().map(|cause| (device.clone(), cause)));
        self.outcome = outcome.map_err(|_| self.failures[0].1.clone());
    }

    /// Another interface would fail as the first did, and opening `xdp` disturbs one.
    fn has_failed_on(&self, port: &Port) -> bool {
        let mut failures = self.failures.iter();
        failures.any(|(device, _)| port.fabric.is_netdev() || port.is(device))
    }
}

pub(super) struct Judge<'a> {
    pub request: &'a Request,
    pub inventory: &'a Inventory,
    pub scope: &'a Scope<'a>,
    pub admission: &'a Admission,
    pub compiled: &'a dyn Fn(&Spec) -> bool,
    pub probes: &'a Probes,
    /// Whether there is a GPU, if the request cares.
    pub gpu: Option<Result<(), String>>,
}

/// A candidate, with what the policy needs to rank it and to warn.
pub(super) struct Judged {
    pub candidate: Candidate,
    /// The user may expect it to be used, since its device is there, yet something stops it.
    pub blocked: bool,
    /// Why it has to make do with a stand-in for a real device.
    pub degraded: Option<String>,
    /// What to add to its reason, whatever the verdict turns out to be.
    pub notes: Vec<String>,
}

impl Judge<'_> {
    pub fn judge(&self, spec: Spec) -> Judged {
        let mut judged = Judged {
            candidate: Candidate {
                spec,
                device: None,
                caps: self.offered(&spec),
                native: spec.caps,
                verdict: Verdict::Usable,
                reason: String::new(),
            },
            blocked: false,
            degraded: None,
            notes: Vec::new(),
        };
        if let Err((verdict, reason)) = self.examine(&mut judged) {
            judged.candidate.verdict = verdict;
            judged.candidate.reason = reason;
        }
        let Candidate {
            verdict, device, ..
        } = &judged.candidate;
        let in_play = device.is_some() && *verdict != Verdict::NotBuilt;
        let of_interest = in_play || (self.is_named(&spec) && *verdict != Verdict::Excluded);
        if of_interest {
            let variables = spec.select.variables.iter();
            judged.notes.extend(variables.filter_map(|v| self.unmet(v)));
            if spec.tested_on.starts_with("never run") {
                judged.notes.push("this provider has never been run".into());
            }
        }
        judged
    }

    /// The first obstacle. Beta comes last, so that the advice to opt in is never in vain.
    fn examine(&self, judged: &mut Judged) -> Result<(), (Verdict, String)> {
        let spec = &judged.candidate.spec.clone();
        self.check_list(spec)?;
        let built = (self.compiled)(spec);
        let allowed = spec.status == Status::Stable
            || self.is_named(spec)
            || self.request.allow_beta == Some(true);
        self.check_caps(self.offered(spec), "")?;
        self.check_limits(spec)?;

        let probe = self.probes.get(spec.name);
        let has_failed = |port: &Port| probe.is_some_and(|probe| probe.has_failed_on(port));
        let found = match self
            .scope
            .find(&spec.select, self.is_named(spec), has_failed)
        {
            Ok(found) => found,
            Err(absence) if !built && self.is_named(spec) => {
                judged.notes.push(absence);
                return Err(not_built(spec));
            }
            Err(absence) => return Err((Verdict::NoDevice, absence)),
        };
        let port = found.port;
        judged.candidate.device = Some(found.device);
        if port.backing == Backing::Software && !port.fabric.is_netdev() {
            judged.candidate.caps = self.offered(spec).difference(Caps::KERNEL_BYPASS);
        }
        judged.degraded = found.faulty.and_then(fault);
        judged.blocked = allowed;
        if !built {
            return Err(not_built(spec));
        }
        if let Some(fault) = fault(port) {
            return Err((Verdict::Unusable, fault));
        }
        self.check_caps(
            judged.candidate.caps,
            &format!(" on {}, a software device", port.name),
        )?;
        if let Some((device, cause)) = probe
            .and_then(|it| it.failures.first())
            .filter(|_| !has_failed(port))
        {
            judged.degraded = Some(format!("{} did not open on {device}: {cause}", spec.name));
        }
        match probe.map(|probe| &probe.outcome) {
            Some(Err(cause)) if has_failed(port) => return Err((Verdict::Failed, cause.clone())),
            Some(&Ok(caps)) => {
                judged.candidate.native = spec.caps.intersection(caps);
                let probed = self.offered(&Spec { caps, ..*spec });
                judged.candidate.caps = judged.candidate.caps.intersection(probed);
                self.check_caps(judged.candidate.caps, " once opened")?;
            }
            Some(Err(_)) | None => {}
        }
        judged.blocked = false;
        if port.has_only_loopback_addresses() && !self.request.loopback_only {
            judged.notes.push("loopback reaches only this host".into());
        }
        if !allowed {
            return Err((Verdict::Beta, format!("is beta: {BETA_REMEDY}")));
        }
        Ok(())
    }

    /// With a GPU, the engine supplies `hmem` on any link, so wanting it favours none.
    fn offered(&self, spec: &Spec) -> Caps {
        match self.gpu {
            Some(Ok(())) => spec.offered() | Caps::HMEM,
            _ => spec.offered(),
        }
    }

    fn is_named(&self, spec: &Spec) -> bool {
        self.admission.named.contains(&spec.name)
    }

    fn check_list(&self, spec: &Spec) -> Result<(), (Verdict, String)> {
        let Some(list) = &self.request.providers else {
            return Ok(());
        };
        if self.admission.excluded.contains(&spec.name) {
            Err((Verdict::Excluded, format!("excluded by {}", list.source)))
        } else if !self.admission.admits(spec.name) {
            Err((Verdict::Excluded, format!("not in {}", list.source)))
        } else {
            Ok(())
        }
    }

    fn check_caps(&self, offered: Caps, when: &str) -> Result<(), (Verdict, String)> {
        match self.request.required.difference(REACH).difference(offered) {
            Caps::NONE => Ok(()),
            lacking => Err((Verdict::Lacking, format!("lacks {lacking}{when}"))),
        }
    }

    fn check_limits(&self, spec: &Spec) -> Result<(), (Verdict, String)> {
        for profile in &self.request.profiles {
            if let Some((limit, has, needs)) = profile.unmet_limit(spec) {
                let reason = format!("its {limit} is {has}, and {} needs {needs}", profile.name);
                return Err((Verdict::Lacking, reason));
            }
        }
        Ok(())
    }

    /// A missing variable is a diagnosis and no obstacle: the vendors' libraries have fallbacks.
    fn unmet(&self, variable: &Variable) -> Option<String> {
        let Variable { name, value, why } = *variable;
        let same = |set, wanted| {
            set == wanted || parse_switch(set).is_some_and(|on| Some(on) == parse_switch(wanted))
        };
        match (self.inventory.variable(name), value) {
            (None, None) => Some(format!("{name} is not set ({why})")),
            (None, Some(wanted)) => Some(format!("{name}={wanted} is not set ({why})")),
            (Some(set), Some(wanted)) if !same(set, wanted) => {
                Some(format!("needs {name}={wanted}, not {set:?} ({why})"))
            }
            (Some(_), _) => None,
        }
    }
}

fn fault(port: &Port) -> Option<String> {
    Some(format!("{port} {}", port.fault.as_ref()?))
}

fn not_built(spec: &Spec) -> (Verdict, String) {
    let reason = match spec.select.feature {
        Some(feature) => format!("left out of this build; enable the Cargo feature `{feature}`"),
        None => "left out of this build".into(),
    };
    (Verdict::NotBuilt, reason)
}
