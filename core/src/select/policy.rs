//! The policy: judge each provider, rank those that could serve, and explain.

use super::report::Candidate;
use super::spelling::printable;
use tautline_transport::{Caps, Spec};

use super::field::{Field, Roles};
use super::inventory::Inventory;
use super::judge::{Judge, Probe, Probes};
use super::list::Admission;
use super::report::{Choice, NoProvider, Report};
use super::request::Request;
use super::scope::Scope;

/// Chooses among `specs`, of which this program can open those that `compiled` accepts.
///
/// The result depends on the arguments alone: nothing is read, opened or logged. A request that names
/// `hmem` has the inventory look for a GPU.
pub fn select(
    specs: &[Spec],
    compiled: &dyn Fn(&Spec) -> bool,
    request: &Request,
    inventory: &Inventory,
) -> Report {
    decide(specs, compiled, request, inventory, &Probes::new())
}

/// Selects, opens the winners, and selects again while one fails or offers less than its spec.
///
/// `try_open` returns the capabilities that it found, or the cause and remedy of a failure. It is
/// called only for a provider that is about to win, and after a failure for its next fabric port.
/// A provider that opened
/// can still lose, so keep only those that the report names.
///
/// # Errors
///
/// If no provider that meets the request could be opened.
pub fn settle(
    specs: &[Spec],
    compiled: &dyn Fn(&Spec) -> bool,
    request: &Request,
    inventory: &Inventory,
    try_open: &mut dyn FnMut(&Choice) -> Result<Caps, String>,
) -> Result<Report, NoProvider> {
    let mut probes = Probes::new();
    loop {
        let report = decide(specs, compiled, request, inventory, &probes);
        // The other two roles depend on who has the remote one.
        let winners = [report.remote(), report.local(), report.fallback()];
        let unopened = |choice: &&Choice| {
            probes
                .get(choice.spec.name)
                .is_none_or(|probe| probe.outcome.is_err())
        };
        let Some(choice) = winners.into_iter().flatten().find(unopened) else {
            return report.conclude();
        };
        let outcome = try_open(choice);
        probes
            .entry(choice.spec.name)
            .or_insert_with(Probe::new)
            .note(&choice.device, outcome);
    }
}

fn decide(
    specs: &[Spec],
    compiled: &dyn Fn(&Spec) -> bool,
    request: &Request,
    inventory: &Inventory,
    probes: &Probes,
) -> Report {
    let list = request.providers.as_ref();
    let (admission, list_mistake) = match list.map(|list| list.resolve(specs)).transpose() {
        Ok(admission) => (admission.unwrap_or_default(), None),
        Err(mistake) => (Admission::of_none(), Some(mistake)),
    };
    let scope = Scope::new(inventory, request);
    let judge = Judge {
        request,
        inventory,
        scope: &scope,
        admission: &admission,
        compiled,
        probes,
        gpu: (request.required | request.preferred)
            .contains(Caps::HMEM)
            .then(|| inventory.gpu()),
    };
    let as_listed = list.is_some_and(|list| !list.filter);
    let specs = admission.order(specs, as_listed).into_iter();
    let field = Field {
        judged: specs.map(|spec| judge.judge(spec)).collect(),
        request,
        pinned: !admission.named.is_empty(),
        as_listed: as_listed && !admission.named.is_empty(),
    };

    let mut roles = field.roles();
    let mistake = list_mistake.or_else(|| scope.mistake());
    let failure = mistake.or_else(|| field.failure(roles, scope.names_a_nic()));
    let failure = failure.map(|what| match &judge.gpu {
        Some(Err(why)) if request.required.contains(Caps::HMEM) => format!("{what}: {why}"),
        _ => what,
    });
    let mut warnings = [&request.warnings[..], &admission.warnings].concat();
    match failure {
        Some(_) => roles = Roles::default(),
        None => warnings.extend(scope.unknown_names().chain(field.warnings(roles))),
    }
    let mut report = Report {
        adapters: Vec::new(),
        local: field.choice(roles.local),
        remote: field.choice(roles.remote),
        fallback: field.choice(roles.fallback),
        dropped: field.dropped(roles),
        candidates: field
            .all()
            .map(|index| field.candidate(index, roles))
            .map(|candidate| Candidate {
                reason: printable(&candidate.reason),
                ..candidate
            })
            .collect(),
        warnings: warnings.into_iter().map(printable).collect(),
        failure: failure.map(printable),
    };
    report.adapters = scope.adapters(&report);
    report
}
