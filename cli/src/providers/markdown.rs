//! `docs/providers.md`. It depends on the specs alone, not on the features of this build.

use tautline::select::{Caps, Profile, Spec};

use super::cells::{devices, setting, support};

pub fn page(specs: &[Spec]) -> String {
    let providers = specs.iter().map(|spec| {
        vec![
            code(spec.name),
            text(spec.summary),
            spec.status.to_string(),
            spec.priority.to_string(),
            devices(spec).join(", "),
            spec.select.feature.map_or(String::new(), code),
            spec.select.library.map_or(String::new(), code),
        ]
    });
    let providers = table(
        [
            "Provider",
            "Path",
            "Status",
            "Priority",
            "Devices",
            "Cargo feature",
            "Loads",
        ],
        providers,
    );

    let caps = specs.iter().map(|spec| {
        let cells = Caps::NAMED
            .iter()
            .map(|&(_, cap)| support(spec, cap).into());
        [code(spec.name)].into_iter().chain(cells).collect()
    });
    let cap_names = Caps::NAMED.iter().map(|(name, _)| code(name));
    let caps = table(["Provider".into()].into_iter().chain(cap_names), caps);

    let tested = specs
        .iter()
        .map(|spec| vec![code(spec.name), text(spec.tested_on)]);
    let tested = table(["Provider", "Tested on"], tested);

    let variables = specs.iter().flat_map(|spec| {
        let variables = spec.select.variables.iter();
        variables.map(|v| vec![code(spec.name), code(&setting(v)), text(v.why)])
    });
    let variables = table(["Provider", "Variable", "Purpose"], variables);

    let profiles = Profile::ALL.iter().map(|profile| {
        let limits = profile
            .limits
            .iter()
            .map(|(name, least)| format!("`{name}` ≥ {least}"));
        vec![
            code(profile.name),
            text(profile.summary),
            list(profile.required.names().map(code)),
            list(profile.preferred.names().map(code)),
            list(limits),
        ]
    });
    let profiles = table(
        ["Profile", "For", "Requires", "Prefers", "Limits"],
        profiles,
    );

    format!(
        "\
<!-- Generated from specs/ by `tautline providers --markdown > docs/providers.md`. -->

# Providers

Highest priority first. [Selection](selection.md) explains how one is chosen.

{providers}

## Capabilities

The engine emulates what a provider lacks natively, where it can.

{caps}

## How each was tested

{tested}

## Environment

{variables}

## Profiles

{profiles}"
    )
}

fn table(
    header: impl IntoIterator<Item: Into<String>>,
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let header: Vec<String> = header.into_iter().map(Into::into).collect();
    let rule = vec!["---".into(); header.len()];
    let rows = [header, rule].into_iter().chain(rows);
    let lines: Vec<_> = rows.map(|row| format!("| {} |", row.join(" | "))).collect();
    lines.join("\n")
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn code(name: &str) -> String {
    format!("`{name}`")
}

/// A spec's prose, kept from being read as markup.
fn text(prose: &str) -> String {
    let escaped = |c| {
        "\\`*[]<>|&"
            .contains(c)
            .then_some('\\')
            .into_iter()
            .chain([c])
    };
    prose.chars().flat_map(escaped).collect()
}
