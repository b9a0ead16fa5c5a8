//! The words that describe a provider in a table.

use tautline::select::{Caps, Fabric, Spec, Variable};

pub(super) fn devices(spec: &Spec) -> Vec<String> {
    let if_named = spec.select.fabrics_if_named.iter();
    let fabrics = spec.select.fabrics.iter().map(Fabric::to_string);
    fabrics
        .chain(if_named.map(|fabric| format!("{fabric} if named")))
        .collect()
}

pub(super) fn setting(Variable { name, value, .. }: &Variable) -> String {
    value.map_or(name.to_string(), |value| format!("{name}={value}"))
}

pub(super) fn support(spec: &Spec, cap: Caps) -> &'static str {
    match (spec.caps.contains(cap), Caps::EMULATED.contains(cap)) {
        (true, true) => "native",
        (false, true) => "emulated",
        (true, false) => "yes",
        (false, false) if cap == Caps::HMEM => "with a GPU",
        (false, false) => "no",
    }
}
