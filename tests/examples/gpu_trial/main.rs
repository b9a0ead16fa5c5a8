//! Checks and times GPU memory between two processes, on whatever `libcuda.so.1` is: a real driver
//! or the lab's model.
//!
//!     gpu_trial check PROVIDER ipc|staged|dma-buf [CHECK...]
//!     gpu_trial bench [UCX_CLIENT]
//!
//! `check` fails unless the memory takes the path that is named. `bench` also runs the program built
//! from `tests/lab/cuda/ucx.c`, if it is given one.

mod bench;
mod failures;
mod memory;
mod ordering;
mod side;
mod transfers;

use side::Side;

type Check = fn(&mut Side);

/// Both processes run each. The last ends one of them.
const CHECKS: &[(&str, Check)] = &[
    ("route", transfers::route),
    ("warnings", transfers::warnings),
    ("messages", transfers::messages),
    ("truncation", transfers::truncation),
    ("floods", transfers::floods),
    ("windows", transfers::windows),
    ("pages", transfers::pages),
    ("own", transfers::own),
    ("stopped", transfers::stopped),
    ("ordered_messages", ordering::messages),
    ("ordered_requests", ordering::requests),
    ("cancelling", ordering::cancelling),
    ("misuse", failures::misuse),
    ("denials", failures::denials),
    ("owners", failures::owners),
    ("reuse", failures::reuse),
    ("mangled_keys", failures::mangled_keys),
    ("killed", failures::killed),
];

/// These need the model, and run only if they are named.
const ON_MODEL: &[(&str, Check)] = &[
    ("faults", failures::faults),
    ("refusal", failures::refusal),
    ("nic_refusal", failures::nic_refusal),
];

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["check", provider, path, ref names @ ..] => check(Side::start(provider, path), names),
        ["bench", ref client @ ..] => bench::compare(client.first().copied()),
        ["time", provider, path] => bench::time(Side::start(provider, path)),
        _ => {
            eprintln!(
                "usage: gpu_trial check PROVIDER ipc|staged|dma-buf [CHECK...] | bench [UCX_CLIENT]"
            );
            std::process::exit(2);
        }
    }
}

fn check(mut side: Side, names: &[&str]) {
    let named = |name: &&str| {
        let mut all = CHECKS.iter().chain(ON_MODEL);
        *all.find(|it| it.0 == *name).expect("a check has that name")
    };
    let checks = match names {
        [] => CHECKS.to_vec(),
        _ => names.iter().map(named).collect(),
    };
    for (name, check) in checks {
        let began = std::time::Instant::now();
        check(&mut side);
        side.meet();
        if side.is_first {
            println!("ok {name} ({} ms)", began.elapsed().as_millis());
        }
    }
    side.finish();
}
