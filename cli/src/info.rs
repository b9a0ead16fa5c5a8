//! `tautline info`: what selection decides, and why.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use tautline::select::{self, Candidate, Choice, Report};
use tautline::{Config, Error, Registry, is_compiled};

use crate::exit::{NoMatch, Usage};
use crate::output::Output;
use crate::selection::{HostArgs, SelectionArgs};

#[derive(Args)]
pub struct InfoArgs {
    #[command(flatten)]
    host: HostArgs,

    /// Judge by the specs alone, and load no library and open no device
    #[arg(long)]
    no_open: bool,

    /// Judge for a process on this NUMA node; implies --no-open
    #[arg(long, value_name = "NODE")]
    numa_node: Option<u32>,

    #[command(flatten)]
    selection: SelectionArgs,
}

pub fn run<R: Registry>(args: &InfoArgs, out: Output) -> Result<()> {
    match args.decide::<R>()? {
        Ok(report) => out.result(&to_json(&report), &report),
        Err(Error::NoProvider(error)) => {
            let report = error.report();
            out.result(&to_json(report), report.candidate_table())?;
            Err(NoMatch(report.failure().unwrap_or_default().into()).into())
        }
        Err(error) => Err(error.into()),
    }
}

impl InfoArgs {
    /// The outer error is in the arguments, and the inner one is selection's answer.
    fn decide<R: Registry>(&self) -> Result<tautline::Result<Report>> {
        let request = self.selection.request()?;
        let elsewhere = self.host.sysroot.is_some();
        if !elsewhere && !self.no_open && self.numa_node.is_none() {
            return Ok(Config::new().request(request).explain_in::<R>());
        }
        let mut inventory = self.host.inventory()?;
        if let Some(node) = self.numa_node {
            let nodes = inventory.numa_nodes();
            if !nodes.contains(&node) {
                let why = format!("this host has no NUMA node {node}; choose one of {nodes:?}");
                return Err(Usage(why).into());
            }
            inventory = inventory.on_numa_node(node);
        }
        let compiled = |spec: &_| elsewhere || is_compiled::<R>(spec);
        let report = select::select(R::SPECS, &compiled, &request, &inventory);
        Ok(report.conclude().map_err(Error::from))
    }
}

fn to_json(report: &Report) -> Value {
    let choice = |Choice { spec, device }: &Choice| {
        json!({
            "provider": spec.name,
            "device": device.name,
            "port": device.port,
            "netdev": device.netdev,
            "addresses": device.addresses,
            "numa_node": device.numa_node,
            "tested_on": spec.tested_on,
        })
    };
    let candidate = |candidate: &Candidate| {
        let device = candidate.device.as_ref();
        json!({
            "provider": candidate.spec.name,
            "device": device.map(|device| &device.name),
            "port": device.and_then(|device| device.port),
            "caps": candidate.caps.names().collect::<Vec<_>>(),
            "verdict": candidate.verdict.to_string(),
            "reason": candidate.reason,
        })
    };
    let adapter = |adapter: &select::Adapter| {
        json!({
            "device": adapter.name,
            "port": adapter.port,
            "fabric": adapter.fabric.to_string(),
            "verdict": adapter.verdict.to_string(),
            "reason": adapter.reason,
        })
    };
    json!({
        "local": report.local().map(choice),
        "remote": report.remote().map(choice),
        "fallback": report.fallback().map(choice),
        "dropped": report.dropped().names().collect::<Vec<_>>(),
        "candidates": report.candidates().iter().map(candidate).collect::<Vec<_>>(),
        "adapters": report.adapters().iter().map(adapter).collect::<Vec<_>>(),
        "warnings": report.warnings(),
        "error": report.failure(),
    })
}
