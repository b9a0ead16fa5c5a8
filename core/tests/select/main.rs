//! Selection, on made-up hosts.

mod host;
mod input;
mod inventory;
mod merit;
mod profiles;
mod rules;

use tautline::select::{
    self, Candidate, Choice, Inventory, NoProvider, PROVIDERS, Report, Request, Spec,
};

use crate::host::Host;

fn inventory(host: &Host) -> Inventory {
    Inventory::from_sysroot(host.root())
        .unwrap()
        .with_variables([])
}

/// Judges the built-in specs as if all were compiled in.
fn judge(host: &Host, request: Request) -> Report {
    judge_with(PROVIDERS, host, request)
}

fn judge_with(specs: &[Spec], host: &Host, request: Request) -> Report {
    select::select(specs, &|_| true, &request, &inventory(host))
}

/// Settles with the `failing` providers refusing to open, and lists those that were tried.
fn open(
    host: &Host,
    request: Request,
    failing: &[&str],
) -> (Result<Report, NoProvider>, Vec<&'static str>) {
    let mut tried = Vec::new();
    let result = select::settle(
        PROVIDERS,
        &|_| true,
        &request,
        &inventory(host),
        &mut |choice| {
            tried.push(choice.spec.name);
            if failing.contains(&choice.spec.name) {
                return Err("cannot load its library".into());
            }
            Ok(choice.spec.caps)
        },
    );
    (result, tried)
}

fn any() -> Request {
    Request::new()
}

fn list(providers: &str) -> Request {
    Request::new().providers(providers)
}

/// The built-in table with one spec changed.
fn table_with(name: &str, change: impl Fn(&mut Spec)) -> Vec<Spec> {
    let mut specs = PROVIDERS.to_vec();
    change(specs.iter_mut().find(|spec| spec.name == name).unwrap());
    specs
}

fn provider(choice: Option<&Choice>) -> &str {
    choice.map_or("none", |choice| choice.spec.name)
}

/// The local, remote and fallback providers.
fn roles(report: &Report) -> [&str; 3] {
    [report.local(), report.remote(), report.fallback()].map(provider)
}

fn remote(report: &Report) -> String {
    report.remote().map_or("none".into(), Choice::to_string)
}

fn candidate<'a>(report: &'a Report, name: &str) -> &'a Candidate {
    let mut candidates = report.candidates().iter();
    candidates.find(|c| c.spec.name == name).unwrap()
}

#[track_caller]
fn assert_says(text: impl AsRef<str>, part: &str) {
    let text = text.as_ref();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[track_caller]
fn assert_fails(report: &Report, cause: &str) {
    assert_eq!(roles(report), ["none"; 3], "{report}");
    assert_says(report.failure().unwrap(), cause);
}

#[track_caller]
fn assert_warns_once(report: &Report, cause: &str) {
    assert_eq!(report.warnings().len(), 1, "{:?}", report.warnings());
    assert_says(&report.warnings()[0], cause);
}
