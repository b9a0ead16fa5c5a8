//! `tautline providers`: the generated table, filtered, side by side or as Markdown.

mod cells;
mod markdown;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::{Map, Value, json};
use tautline::select::{self, Caps, Fabric, Profile, Spec, Status, Variable};
use tautline::{Registry, is_compiled};

use self::cells::{devices, setting, support};
use crate::exit::NoMatch;
use crate::output::{Output, columns};
use crate::selection::profile_help;

#[derive(Args)]
pub struct ProvidersArgs {
    /// Show these providers in full, side by side
    #[arg(value_name = "NAME")]
    names: Vec<String>,

    /// Only providers with these capabilities
    #[arg(short, long)]
    caps: Vec<Caps>,

    /// Only providers of this status
    #[arg(long, ignore_case = true)]
    status: Option<StatusWord>,

    #[arg(long, value_name = "NAME", value_parser = select::parse_profile)]
    #[arg(help = profile_help("Only providers that meet a profile"))]
    profile: Option<Profile>,

    /// Only providers in this build
    #[arg(long)]
    compiled: bool,

    /// Print the manual's page on providers
    #[arg(long)]
    markdown: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum StatusWord {
    Stable,
    Beta,
}

pub fn run<R: Registry>(args: &ProvidersArgs, out: Output) -> Result<()> {
    let named = select::parse_providers(&args.names.join(","), R::SPECS);
    let mut specs = named.clone().unwrap_or_default();
    specs.retain(|spec| args.admits::<R>(spec));
    let mut by_priority = specs.clone();
    by_priority.sort_by_key(|spec| std::cmp::Reverse(spec.priority));
    let json = json!({ "providers": by_priority.iter().map(to_json::<R>).collect::<Vec<_>>() });
    if specs.is_empty() {
        if out.json {
            out.line(json)?;
        }
        let why = named.map_or_else(
            |mistake| mistake.to_string(),
            |_| "no provider matches".into(),
        );
        return Err(NoMatch(why).into());
    }
    let text = if args.markdown {
        markdown::page(&specs)
    } else if args.names.is_empty() {
        overview::<R>(&specs)
    } else {
        side_by_side::<R>(&specs)
    };
    out.result(&json, text)
}

impl ProvidersArgs {
    fn admits<R: Registry>(&self, spec: &Spec) -> bool {
        let status = self.status.map(|word| match word {
            StatusWord::Stable => Status::Stable,
            StatusWord::Beta => Status::Beta,
        });
        (spec.offered() | select::WITH_GPU).contains(self.caps.iter().copied().collect())
            && status.is_none_or(|status| status == spec.status)
            && self.profile.is_none_or(|profile| profile.is_met_by(spec))
            && (!self.compiled || is_compiled::<R>(spec))
    }
}

fn to_json<R: Registry>(spec: &Spec) -> Value {
    let fabrics = |fabrics: &[Fabric]| fabrics.iter().map(Fabric::to_string).collect::<Vec<_>>();
    let limits = spec
        .limits
        .iter()
        .map(|&(name, value)| (name.into(), value.into()));
    let variable = |v: &Variable| json!({ "name": v.name, "value": v.value, "why": v.why });
    json!({
        "name": spec.name,
        "summary": spec.summary,
        "status": spec.status.to_string(),
        "priority": spec.priority,
        "compiled": is_compiled::<R>(spec),
        "feature": spec.select.feature,
        "caps": spec.offered().names().collect::<Vec<_>>(),
        "native_caps": spec.caps.names().collect::<Vec<_>>(),
        "limits": limits.collect::<Map<_, _>>(),
        "fabrics": fabrics(spec.select.fabrics),
        "fabrics_if_named": fabrics(spec.select.fabrics_if_named),
        "library": spec.select.library,
        "variables": spec.select.variables.iter().map(variable).collect::<Vec<_>>(),
        "tested_on": spec.tested_on,
    })
}

fn overview<R: Registry>(specs: &[Spec]) -> String {
    let header = [
        "PROVIDER",
        "STATUS",
        "PRIORITY",
        "BUILT",
        "CAPABILITIES",
        "TESTED ON",
    ];
    let rows = specs.iter().map(|spec| {
        [
            spec.name.into(),
            spec.status.to_string(),
            spec.priority.to_string(),
            built::<R>(spec),
            spec.caps.difference(Caps::EMULATED).to_string(),
            spec.tested_on.into(),
        ]
    });
    let table = columns([header.map(String::from)].into_iter().chain(rows));
    format!(
        "{table}\n\nEvery provider also offers {}. `tautline providers NAME...` shows which are native.",
        Caps::EMULATED
    )
}

fn side_by_side<R: Registry>(specs: &[Spec]) -> String {
    let mut rows = Vec::new();
    let mut row = |label: &str, cell: &dyn Fn(&Spec) -> String| {
        let cells = specs.iter().map(cell);
        rows.push([label.into()].into_iter().chain(cells).collect::<Vec<_>>());
    };
    row("provider", &|spec| spec.name.into());
    row("status", &|spec| spec.status.to_string());
    row("priority", &|spec| spec.priority.to_string());
    row("built", &built::<R>);
    row("library", &|spec| spec.select.library.unwrap_or("-").into());
    row("devices", &|spec| devices(spec).join("\n"));
    for &(name, cap) in Caps::NAMED {
        row(name, &|spec| support(spec, cap).into());
    }
    let yes_or_no = |yes| String::from(if yes { "yes" } else { "no" });
    row("reliable link", &|spec| yes_or_no(spec.link.reliable));
    row("ordered link", &|spec| yes_or_no(spec.link.ordered));
    let mut limits: Vec<_> = specs
        .iter()
        .flat_map(|spec| spec.limits)
        .map(|l| l.0)
        .collect();
    limits.sort_unstable();
    limits.dedup();
    for name in limits {
        row(name, &|spec| {
            spec.limit(name)
                .map_or("-".into(), |value| value.to_string())
        });
    }

    let mut text = columns(rows);
    for spec in specs {
        text += &format!(
            "\n\n{}: {}\n  tested on: {}",
            spec.name, spec.summary, spec.tested_on
        );
        for variable in spec.select.variables {
            text += &format!("\n  needs {}: {}", setting(variable), variable.why);
        }
    }
    text
}

fn built<R: Registry>(spec: &Spec) -> String {
    match is_compiled::<R>(spec) {
        true => "yes".into(),
        false => format!("no (feature {})", spec.select.feature.unwrap_or_default()),
    }
}
