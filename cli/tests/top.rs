//! `top`, on endpoints of this process and of a stopped one.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tautline::{Config, Endpoint, Filter, Peer};

/// Only guards against hangs.
const PATIENCE: Duration = Duration::from_secs(60);

fn tautline(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tautline"));
    command.env_clear().args(args.split_whitespace());
    command
}

fn top(args: &str) -> String {
    let output = tautline(&format!("top {args}")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn endpoints(pid: u32) -> Vec<Value> {
    let all: Value = serde_json::from_str(&top(&format!("--json {pid}"))).unwrap();
    all["endpoints"].as_array().unwrap().clone()
}

/// The first of a process's endpoints that comes to meet a condition.
#[track_caller]
fn eventually(pid: u32, holds: impl Fn(&Value) -> bool) -> Value {
    let start = Instant::now();
    loop {
        let all = endpoints(pid);
        if let Some(found) = all.iter().find(|one| holds(one)) {
            return found.clone();
        }
        assert!(start.elapsed() < PATIENCE, "{all:#?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn id(endpoint: &Endpoint) -> String {
    format!("{:016x}", endpoint.address().identity().id)
}

/// The only peer of one of this process's endpoints, once it meets a condition.
#[track_caller]
fn peer_of(endpoint: &Endpoint, holds: impl Fn(&Value) -> bool) -> Value {
    let is_it = |one: &Value| one["id"] == id(endpoint) && holds(&one["peers"][0]);
    eventually(std::process::id(), is_it)["peers"][0].clone()
}

fn pair(provider: &str) -> (Endpoint, Endpoint, Peer) {
    let config = Config::new().providers(provider).timeout(PATIENCE);
    let config = match provider {
        "shm" => config,
        _ => config.device("127.0.0.1"),
    };
    let (mut here, there) = (config.open().unwrap(), config.open().unwrap());
    let peer = here.peer(&there.address()).unwrap();
    (here, there, peer)
}

#[test]
fn it_shows_traffic_and_queues_as_the_api_does_and_no_secret() {
    for (provider, device) in [("shm", "memory"), ("tcp", "lo")] {
        let (mut here, mut there, peer) = pair(provider);
        for _ in 0..3 {
            here.send(peer, 7, b"a private payload").unwrap();
        }
        there.recv(7, &mut [0; 64]).unwrap();
        let ticket = here.post_recv(Filter::tag(0x2a).from_peer(peer), vec![0; 100]);

        let shown = peer_of(&here, |it| {
            it["queues"]["receives"] == 1 && it["pid"].is_u64()
        });
        let host = rustix::system::uname();
        assert_eq!(shown["host"], *host.nodename().to_string_lossy());
        assert_eq!(shown["id"], id(&there));
        assert_eq!(
            (&shown["provider"], &shown["device"]),
            (&json!(provider), &json!(device))
        );
        assert_eq!(
            (&shown["sent"]["messages"], &shown["sent"]["bytes"]),
            (&json!(3), &json!(51))
        );
        let oldest = ["operation", "waits_for", "tag", "len"].map(|key| &shown["oldest"][key]);
        assert_eq!(json!(oldest), json!(["receive", "message", 0x2a, 100]));
        peer_of(&there, |it| {
            it["received"]["messages"] == 1 && it["queues"]["unexpected"] == 2
        });

        let own = here.status().unwrap().peers[0];
        assert_eq!(
            (own.sent.bytes, own.receives, own.oldest().unwrap().tag),
            (51, 1, 0x2a)
        );

        let pid = std::process::id();
        let said = top(&format!("--json {pid}")) + &top(&pid.to_string());
        let secret = here.address().identity().secret;
        for private in [
            "private",
            &secret.to_string(),
            &format!("{secret:x}"),
            "tl:",
        ] {
            assert!(!said.contains(private), "{said}");
        }
        here.abandon(ticket);
        let closed = id(&here);
        drop(here);
        assert!(
            endpoints(std::process::id())
                .iter()
                .all(|one| one["id"] != closed)
        );
    }
}

#[test]
fn it_says_what_a_send_waits_for() {
    let (mut here, mut there, peer) = pair("shm");
    // The operation that is stuck takes over the entry of one that has moved.
    let received = there.post_recv(1, vec![0; 64 << 20]);
    here.send(peer, 1, &vec![0; 64 << 20]).unwrap();
    there.wait(received).unwrap().result.unwrap();
    let ticket = here.post_send(peer, 9, vec![0; 64 << 20]);
    let shown = peer_of(&here, |it| {
        it["oldest"]["waits_for"] == "receive" && it["oldest"]["seconds"].as_f64() > Some(0.5)
    });
    assert_eq!(
        (&shown["oldest"]["tag"], &shown["queues"]["sends"]),
        (&json!(9), &json!(1))
    );
    let text = top(&std::process::id().to_string());
    assert!(
        text.contains("send (67108864 bytes, tag 0x9) has waited"),
        "{text}"
    );
    here.abandon(ticket);
}

#[test]
fn it_sees_a_job_running_and_stopped_and_nothing_afterwards() {
    let mut job = tautline("bench rate --size 8 --seconds 600 --timeout 600 --wait adaptive");
    let mut job = job.stdout(Stdio::null()).spawn().unwrap();
    let outcome = std::panic::catch_unwind({
        let (pid, signal_to) = (job.id(), Pid::from_child(&job));
        move || {
            eventually(pid, |it| {
                it["peers"][0]["sent"]["messages_per_s"].as_f64() > Some(0.0)
            });
            kill_process(signal_to, Signal::STOP).unwrap();
            let stopped = eventually(pid, |it| it["stopped"] == true);
            let sent = &stopped["peers"][0]["sent"];
            assert!(sent["messages"].as_u64() > Some(0) && sent["messages_per_s"] == 0.0);
            assert!(top(&pid.to_string()).contains("STOPPED"));
        }
    });
    job.kill().unwrap();
    job.wait().unwrap();
    outcome.unwrap();
    assert_eq!(endpoints(job.id()), [] as [Value; 0]);
}
