//! `bench` and `check` between real processes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Only guards against hangs.
const PATIENT: &str = "--timeout 60";
const BRIEF_BENCH: &str = "bench --json --seconds 0.02 --timeout 60";

fn command(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tautline"));
    command.env_clear().args(args.split_whitespace());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(args: &str) -> Output {
    command(args).output().unwrap()
}

#[track_caller]
fn lines(output: &Output) -> Vec<Value> {
    assert!(output.status.success(), "{output:?}");
    let parse = |line: std::io::Result<String>| serde_json::from_str(&line.unwrap()).unwrap();
    output.stdout.lines().map(parse).collect()
}

#[track_caller]
fn only_line(output: &Output) -> Value {
    let [line] = lines(output).try_into().unwrap();
    line
}

#[track_caller]
fn assert_fails(output: &Output, status: i32, words: &str) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{said}");
    assert!(said.contains(words), "{said}");
}

/// Starts a listening side on a free port, and gives its HOST:PORT.
fn listen(args: &str, host: &str) -> (Child, String) {
    let args = format!("{args} --listen {host}:0");
    let mut child = command(&args).spawn().unwrap();
    let mut line = String::new();
    let mut stderr = BufReader::with_capacity(1, child.stderr.as_mut().unwrap());
    stderr.read_line(&mut line).unwrap();
    (child, line.split_whitespace().last().unwrap().to_owned())
}

#[test]
fn a_bad_job_variable_is_bad_usage() {
    let output = command("check").env("TAUTLINE_RANK", "0").output().unwrap();
    assert_fails(&output, 2, "without TAUTLINE_RENDEZVOUS");
}

#[test]
fn built_in_providers_conform() {
    for (selection, provider, device) in [
        ("", "shm", "memory"),
        ("-p tcp -d 127.0.0.1", "tcp", "lo"),
        ("-p tcp -d ::1", "tcp", "lo"),
    ] {
        let result = only_line(&run(&format!("check --json {PATIENT} {selection}")));
        assert_eq!(result["provider"], provider);
        assert_eq!(result["device"], device);
        assert_eq!(result["failed"], 0);
        // Only shm claims to reach a target that does not poll.
        assert_eq!(result["skipped"], u64::from(provider != "shm"), "{result}");
    }
}

#[test]
fn bare_bench_gives_every_figure_for_each_size() {
    let rows = lines(&run(BRIEF_BENCH));
    assert_eq!(rows.len(), 7);
    for row in rows {
        let figure = |key: &str| row[key].as_f64().unwrap();
        assert_eq!(row["provider"], "shm");
        assert!(figure("latency_ns") > 0.0);
        assert!(figure("p50_ns") <= figure("p99_ns") && figure("p99_ns") <= figure("p999_ns"));
        assert!(figure("gb_per_s") > 0.0 && figure("mmsg_per_s") > 0.0);
    }
}

#[test]
fn every_option_works_on_each_provider() {
    for provider in ["shm", "tcp"] {
        for (options, key, size) in [
            ("lat --size 0", "latency_ns", 0),
            ("LAT --size 3 --wait block", "latency_ns", 3),
            ("lat --size 64k --verify --alloc", "latency_ns", 64 << 10),
            ("rate --size 9 --batch --wait adaptive", "mmsg_per_s", 9),
            ("rate --size 1 --batch --verify", "mmsg_per_s", 1),
            ("bw --size 1MiB --verify", "gb_per_s", 1 << 20),
            ("bw --size 64K --alloc", "gb_per_s", 64 << 10),
        ] {
            let row = only_line(&run(&format!("{BRIEF_BENCH} -p {provider} {options}")));
            assert_eq!(row["provider"], provider);
            assert_eq!(row["size"], size);
            assert!(row[key].as_f64().unwrap() > 0.0);
        }
    }
}

#[test]
fn a_device_or_a_capability_leads_to_the_network() {
    for (selection, provider) in [
        ("-d lo", "tcp"),
        ("-c remote_comm", "tcp"),
        ("-p ^shm", "tcp"),
        ("-p shm,tcp -d lo", "shm"),
        ("-c kernel_bypass", "shm"),
    ] {
        let row = only_line(&run(&format!("{BRIEF_BENCH} lat --size 8 {selection}")));
        assert_eq!(row["provider"], provider, "{selection}");
    }
}

#[test]
fn mistakes_are_refused() {
    for (args, status, words) in [
        ("bench --size 1000000G", 2, "smaller --size"),
        ("bench --size 1.5", 2, "whole number"),
        ("bench --seconds NaN", 2, "number of seconds"),
        ("bench --cpus 0", 2, "two CPU numbers"),
        ("bench --cpus 0,99999", 2, "CPU 99999"),
        ("bench --connect nowhere", 2, "HOST:PORT"),
        ("bench -c hmem", 61, "hmem"),
        ("check -c hmem", 61, "hmem"),
    ] {
        let output = run(args);
        assert_fails(&output, status, words);
        let errors = output.stderr.lines().map(Result::unwrap);
        assert_eq!(errors.filter(|l| l.starts_with("error")).count(), 1);
    }
}

#[test]
fn the_connecting_side_rules_and_strays_are_turned_away() {
    let (listener, place) = listen(&format!("bench bw --size 1M {PATIENT}"), "127.0.0.1");
    let mut stray = TcpStream::connect(&place).unwrap();
    stray.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert_fails(&run(&format!("check --connect {place}")), 1, "run the same");

    let args = format!("{BRIEF_BENCH} lat --size 16 -p tcp --connect {place}");
    let row = only_line(&run(&args));
    assert_eq!(row["provider"], "tcp");
    assert_eq!(row["size"], 16);
    assert!(lines(&listener.wait_with_output().unwrap()).is_empty());
}

#[test]
fn check_pairs_over_a_connection_and_passes_on_the_peer_s_error() {
    let (listener, place) = listen(&format!("check {PATIENT}"), "[::1]");
    let args = format!("check --json --quick -c remote_comm {PATIENT} --connect {place}");
    assert_eq!(only_line(&run(&args))["provider"], "tcp");
    assert!(lines(&listener.wait_with_output().unwrap()).is_empty());

    let (listener, place) = listen(&format!("check -c hmem {PATIENT}"), "127.0.0.1");
    let output = run(&format!("check {PATIENT} --connect {place}"));
    assert_fails(&output, 1, "the peer says: no provider");
    assert_fails(&listener.wait_with_output().unwrap(), 61, "hmem");
}

#[test]
fn ranks_pair_up_and_the_first_prints() {
    for args in [
        format!("{BRIEF_BENCH} rate --size 8 --wait block"),
        format!("check --json --quick {PATIENT}"),
    ] {
        let place = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
        let place = place.unwrap().to_string();
        let ranks = ["0", "1", "2", "3"].map(|rank| {
            let mut command = command(&args);
            command.env("TAUTLINE_RENDEZVOUS", &place);
            command.envs([("TAUTLINE_RANK", rank), ("TAUTLINE_SIZE", "4")]);
            command.spawn().unwrap()
        });
        let printed = ranks.map(|rank| lines(&rank.wait_with_output().unwrap()));
        assert_eq!(printed.each_ref().map(Vec::len), [1, 0, 0, 0]);
        assert!(printed[0][0]["pairs"] == 2 || printed[0][0]["failed"] == 0);
    }
}

#[test]
fn a_peer_that_never_comes_is_an_error() {
    let output = run("bench --listen 127.0.0.1:0 --timeout 0.05");
    assert_fails(&output, 1, "no peer came");
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let place = mute.local_addr().unwrap();
    let args = format!("check --connect {place} --timeout 0.05");
    assert_fails(&run(&args), 1, "has not answered");
    drop(mute);
    assert_fails(&run(&args), 1, "--listen");
}

/// A benchmark that has printed its first result and has long to go, and the peer that it started.
fn under_way(options: &str) -> (Child, Pid) {
    let sizes = ["8"; 1000].join(",");
    let args = format!("bench lat --json --wait block --seconds 0.1 --size {sizes} {options}");
    let mut child = command(&args).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let id = child.id();
    let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
    let peer = Pid::from_raw(children.trim().parse().unwrap()).unwrap();
    (child, peer)
}

fn has_ended(process: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", process.as_raw_nonzero()));
    status.map_or(true, |status| status.contains("State:\tZ"))
}

#[test]
fn a_peer_that_dies_or_stops_is_an_error_and_is_not_left_behind() {
    for (signal, options) in [
        (Signal::KILL, "-p shm"),
        (Signal::KILL, "-p tcp"),
        (Signal::STOP, "--timeout 2"),
    ] {
        let (bench, peer) = under_way(options);
        kill_process(peer, signal).unwrap();
        assert_fails(&bench.wait_with_output().unwrap(), 1, "peer");
        assert!(has_ended(peer));
    }
}

#[test]
fn the_peer_does_not_outlive_a_killed_command() {
    let (mut bench, peer) = under_way(PATIENT);
    // Stopped, it cannot notice by itself.
    kill_process(peer, Signal::STOP).unwrap();
    bench.kill().unwrap();
    bench.wait().unwrap();
    let start = Instant::now();
    while !has_ended(peer) {
        assert!(start.elapsed() < Duration::from_secs(60));
        thread::sleep(Duration::from_millis(1));
    }
}
