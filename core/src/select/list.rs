//! Provider lists: ours, in order of preference, and libfabric's `FI_PROVIDER` filter.

use std::cmp::Reverse;

use tautline_transport::Spec;

use super::spelling::unknown;

/// libfabric's utility providers. The engine does their work, so they select nothing.
const LAYERS: [&str; 3] = ["rxm", "rxd", "mrail"];
/// Providers whose only reliable connectionless form in libfabric is under this layer.
const ALWAYS_LAYERED: [(&str, &str); 2] = [("verbs", "rxm"), ("udp", "rxd")];
/// libfabric's providers that have no counterpart here.
const FOREIGN: [&str; 8] = [
    "net", "ucx", "sm2", "lnx", "lpp", "rstream", "mlx", "off_coll",
];
/// Our libfabric plug-in, which a job's `FI_PROVIDER` names for its MPI library.
const PLUG_IN: &str = "tautline";

/// The names in a list, each with whether it is excluded. A caret before the first name covers the
/// whole list, and a later one covers one name.
pub(super) fn words(text: &str) -> Vec<(&str, bool)> {
    let (mut words, mut exclude_all, mut exclude_next) = (Vec::new(), false, false);
    for word in text.split(|c: char| c == ',' || c.is_whitespace()) {
        exclude_next |= word.starts_with('^');
        exclude_all |= exclude_next && words.is_empty();
        let word = word.trim_start_matches('^');
        if !word.is_empty() {
            words.push((word, std::mem::take(&mut exclude_next) || exclude_all));
        }
    }
    words
}

/// A list as typed. Its names mean something only beside a table of specs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ProviderList {
    entries: Vec<Entry>,
    /// How to refer to it in messages.
    pub source: &'static str,
    /// Whether it has libfabric's meaning: order is ignored, and unknown names are not fatal.
    pub filter: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    name: String,
    layer: Option<String>,
    excluded: bool,
}

/// What a list says of a table's providers.
#[derive(Default)]
pub(super) struct Admission {
    /// The providers named, in the list's order; empty if the list only excludes.
    pub named: Vec<&'static str>,
    pub excluded: Vec<&'static str>,
    pub warnings: Vec<String>,
    /// Whether the providers not named are ruled out.
    closed: bool,
}

impl Admission {
    /// What a list with a mistake in it admits.
    pub fn of_none() -> Self {
        Self {
            closed: true,
            ..Self::default()
        }
    }

    pub fn admits(&self, name: &str) -> bool {
        !self.excluded.contains(&name) && (!self.closed || self.named.contains(&name))
    }

    /// Sorts by priority, or first by the list's order.
    pub fn order(&self, specs: &[Spec], as_listed: bool) -> Vec<Spec> {
        let mut specs = specs.to_vec();
        specs.sort_by_key(|spec| {
            let place = self.named.iter().position(|&name| name == spec.name);
            let place = place.filter(|_| as_listed).unwrap_or(usize::MAX);
            (place, Reverse(spec.priority), spec.name)
        });
        specs
    }
}

impl ProviderList {
    /// A list without entries is no list.
    pub fn parse(text: &str, source: &'static str, filter: bool) -> Option<Self> {
        let text = text.to_lowercase();
        let text = text.split(';').map(str::trim).collect::<Vec<_>>().join(";");
        let mut entries = Vec::new();
        for (word, excluded) in words(&text) {
            let (name, layer) = word.split_once(';').unwrap_or((word, ""));
            if filter && name == PLUG_IN {
                continue;
            }
            entries.push(Entry {
                name: name.to_owned(),
                layer: (!layer.is_empty()).then(|| layer.to_owned()),
                excluded,
            });
        }
        (!entries.is_empty()).then_some(Self {
            entries,
            source,
            filter,
        })
    }

    pub fn includes(&self) -> bool {
        self.entries.iter().any(|entry| !entry.excluded)
    }

    pub fn resolve(&self, specs: &[Spec]) -> Result<Admission, String> {
        let known: Vec<_> = specs.iter().map(|spec| spec.name).collect();
        let mut admission = Admission::default();
        let mut mistakes = Vec::new();
        for entry in &self.entries {
            match entry.provider(&known) {
                Ok(Some(name)) if entry.excluded => admission.excluded.push(name),
                Ok(Some(name)) => admission.named.push(name),
                Ok(None) => {}
                Err(mistake) => mistakes.push(format!("{} has an {mistake}", self.source)),
            }
        }
        let mut included = self.entries.iter().filter(|entry| !entry.excluded);
        let in_vain = included.next().filter(|_| admission.named.is_empty());
        if (in_vain.is_some() || !self.filter) && !mistakes.is_empty() {
            return Err(mistakes.swap_remove(0));
        }
        if let Some(Entry { name, .. }) = in_vain {
            let what = match layer_name(name) {
                Some(_) => {
                    "a libfabric layer, not a provider; put a provider first, as in `verbs;ofi_rxm`"
                }
                None => {
                    "a libfabric provider that Tautline does not have (see `tautline providers`)"
                }
            };
            return Err(format!("{} names `{name}`, {what}", self.source));
        }
        admission.warnings = mistakes;
        admission.closed = !admission.named.is_empty();
        Ok(admission)
    }
}

impl Entry {
    /// The provider that it includes or excludes; none if it only means something to libfabric.
    fn provider(&self, known: &[&'static str]) -> Result<Option<&'static str>, String> {
        // `net` was a fork of `tcp`, and is now libfabric's other name for it.
        let name = match self.name.as_str() {
            "net" if !self.excluded => "tcp",
            name => name,
        };
        let Some(&provider) = known.iter().find(|&&known| known == name) else {
            let foreign = FOREIGN.contains(&name) || name.starts_with("ofi_hook_");
            return if foreign || layer_name(name).is_some() {
                Ok(None)
            } else {
                Err(unknown("provider", name, known))
            };
        };
        let Some(typed) = &self.layer else {
            return Ok(Some(provider));
        };
        let outermost = typed.split(';').next().unwrap_or_default();
        let layer = layer_name(outermost)
            .ok_or_else(|| unknown("layer", typed, &["ofi_rxm", "ofi_rxd"]))?;
        let whole = !self.excluded || ALWAYS_LAYERED.contains(&(provider, layer));
        Ok(whole.then_some(provider))
    }
}

fn layer_name(name: &str) -> Option<&str> {
    Some(name.strip_prefix("ofi_").unwrap_or(name)).filter(|name| LAYERS.contains(name))
}
