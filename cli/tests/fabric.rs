//! `fabric` among real processes on one host. The lab's `fabric` suite has real faults.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

fn command(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tautline"));
    command.env_clear().arg("fabric");
    command.args(args.split_whitespace());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs one rank for each set of arguments, and gives rank 0's output.
fn job(args: &[&str]) -> Output {
    // An address of this process's own, at which no other test can take the port meanwhile.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let free = TcpListener::bind(format!("127.{}.{b}.{c}:0", a + 64)).unwrap();
    let place = free.local_addr().unwrap().to_string();
    drop(free);
    let ranks = args.iter().enumerate().map(|(rank, own)| {
        command(&format!("--seconds 0.01 --timeout 60 {own}"))
            .env("TAUTLINE_RENDEZVOUS", &place)
            .env("TAUTLINE_RANK", rank.to_string())
            .env("TAUTLINE_SIZE", args.len().to_string())
            .spawn()
            .unwrap()
    });
    let ranks = Vec::from_iter(ranks).into_iter();
    let mut outputs = Vec::from_iter(ranks.map(|rank| rank.wait_with_output().unwrap()));
    for other in &outputs[1..] {
        assert!(other.status.success(), "{other:?}");
        assert!(other.stdout.is_empty(), "{other:?}");
    }
    outputs.swap_remove(0)
}

fn pairs(output: &Output) -> Vec<Value> {
    let result: Value = serde_json::from_slice(&output.stdout).expect("rank 0 prints JSON");
    result["pairs"].as_array().unwrap().clone()
}

#[test]
fn each_pair_has_one_entry() {
    let output = job(&["--json -p tcp"; 3]);
    let pairs = pairs(&output);
    let ranks = Value::from_iter(pairs.iter().map(|pair| pair["ranks"].clone()));
    assert_eq!(ranks, json!([[0, 1], [0, 2], [1, 2]]));
    for pair in &pairs {
        assert_eq!(pair["routes"], json!(["tcp on lo", "tcp on lo"]));
        assert!(pair["latency_ns"].as_f64().unwrap() > 0.0, "{pair}");
        assert!(pair["gb_per_s"].as_f64().unwrap() > 0.0, "{pair}");
    }
    // On a busy machine a pair can really be slow.
    let is_sound = pairs.iter().all(|pair| pair["verdict"] == "ok");
    assert_eq!(output.status.code(), Some(i32::from(!is_sound)));
}

#[test]
fn a_rank_that_cannot_take_part_does_not_stop_the_rest() {
    for (odd_one, cause) in [
        ("-p tcp", "no provider in common"),
        ("-p tcp -d absent0", "a rank could not open an endpoint"),
    ] {
        let output = job(&["--json -p shm", odd_one, "-p shm"]);
        assert_eq!(output.status.code(), Some(1));
        let causes = pairs(&output).into_iter().map(|pair| pair["cause"].clone());
        assert_eq!(Value::from_iter(causes), json!([cause, null, cause]));
    }
}

#[test]
fn a_pair_below_the_least_rate_is_slow_and_drawn() {
    let folder = tempfile::tempdir().unwrap();
    let svg = folder.path().join("map.svg");
    let output = job(&[&format!("--min-rate 1e6 --svg {}", svg.display()), ""]);
    let text = String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.status.code(), Some(1));
    assert!(
        text.contains("(rank 1)  SS\n") && text.contains("slow pair: "),
        "{text}"
    );
    let picture = fs::read_to_string(svg).unwrap();
    assert_eq!(picture.matches("(rank 1): ").count(), 2, "{picture}");
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_the_run() {
    let output = job(&["--svg /proc/absent/map.svg", ""]);
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1));
    assert!(said.starts_with("error: cannot write"), "{said}");
}

#[test]
fn it_needs_a_job() {
    let output = command("").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("TAUTLINE_RENDEZVOUS"));
}
