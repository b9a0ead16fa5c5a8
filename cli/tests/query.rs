//! `info`, `providers`, `devices`, completions and man pages, through the binary.

#[allow(dead_code, reason = "the policy's tests use the rest")]
#[path = "../../core/tests/select/host.rs"]
mod host;

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::host::{Host, INFINIBAND, OMNI_PATH};

struct Run {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Run {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    fn provider_names(&self) -> Vec<String> {
        let name = |provider: &Value| provider["name"].as_str().unwrap().to_owned();
        self.json()["providers"]
            .as_array()
            .unwrap()
            .iter()
            .map(name)
            .collect()
    }
}

fn command(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tautline"));
    command.env_clear().args(args.split(' '));
    command
}

fn on(host: &Host, args: &str) -> Command {
    let mut command = command(args);
    command.arg("--sysroot").arg(host.root());
    command
}

fn run(command: &mut Command) -> Run {
    let output = command.output().unwrap();
    Run {
        status: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

#[test]
fn the_manuals_report_is_what_info_prints() {
    let manual = include_str!("../../docs/selection.md");
    let (_, shown) = manual
        .split_once("$ tautline info --sysroot omni-path-host\n")
        .unwrap();
    let printed = run(&mut on(&Host::with("hfi1_0", OMNI_PATH), "info")).stdout;
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    for line in shown.lines().take_while(|&line| line != "```") {
        let start = squeeze(line.trim_end_matches("..."));
        assert!(
            printed.lines().any(|one| squeeze(one).starts_with(&start)),
            "`{line}` is not in:\n{printed}"
        );
    }
}

#[test]
fn info_gives_every_candidate_a_verdict_and_a_reason() {
    let host = Host::with("hfi1_0", OMNI_PATH);
    let info = run(&mut on(&host, "info --json --prefer FI_HMEM|msg"));
    assert_eq!((info.status, &*info.stderr), (0, ""));
    let info = info.json();
    assert_eq!(info["local"]["provider"], "shm");
    assert_eq!(info["remote"]["provider"], "psm2");
    assert_eq!(
        (&info["remote"]["device"], &info["remote"]["port"]),
        (&json!("hfi1_0"), &json!(1))
    );
    assert_eq!(info["dropped"], json!(["hmem"]));

    let text = run(&mut on(&host, "info --prefer hmem")).stdout;
    let candidates = info["candidates"].as_array().unwrap();
    assert_eq!(candidates.len(), tautline::select::PROVIDERS.len());
    for candidate in candidates {
        let parts = ["provider", "verdict", "reason"].map(|key| candidate[key].as_str().unwrap());
        assert!(text.lines().any(|line| {
            parts
                .iter()
                .all(|part| !part.is_empty() && line.contains(part))
        }));
    }
}

#[test]
fn info_on_this_host_finds_shm_and_tcp() {
    let info = run(&mut command("info --json -d 127.0.0.1")).json();
    assert_eq!(info["local"]["provider"], "shm");
    assert_eq!(info["remote"]["provider"], "tcp");
    assert_eq!(info["remote"]["device"], "lo");
}

#[test]
fn info_opens_the_winners_unless_told_not_to() {
    let with_one_spare_descriptor = |args| {
        let mut shell = Command::new("/bin/sh");
        let script = format!("exec 3>&-; ulimit -n 4; exec \"$0\" info --json -p shm {args}");
        shell
            .env_clear()
            .args(["-c", &script, env!("CARGO_BIN_EXE_tautline")]);
        run(&mut shell)
    };
    let opened = with_one_spare_descriptor("");
    assert_eq!(opened.status, 61, "{}", opened.stderr);
    assert_eq!(opened.json()["candidates"][0]["verdict"], "failed");
    assert_eq!(with_one_spare_descriptor("--no-open").status, 0);
}

#[test]
fn no_match_exits_61_and_still_prints_the_report() {
    let info = run(&mut on(&Host::ethernet(), "--json info -p verbs"));
    assert_eq!(info.status, 61);
    assert!(
        info.stderr.contains("verbs: no InfiniBand"),
        "{}",
        info.stderr
    );
    assert_eq!(info.json()["remote"], Value::Null);
    assert_eq!(info.json()["candidates"][0]["verdict"], "no-device");
}

#[test]
fn bad_usage_exits_2() {
    for args in [
        "info -c taged",
        "info --profile mpi",
        "info --sysroot /nonexistent",
        "info --numa-node 100000",
        "devices -d nosuch0",
    ] {
        let run = run(&mut command(args));
        assert_eq!((run.status, &*run.stdout), (2, ""), "{args}");
    }
    assert_eq!(
        run(command("info").env("TAUTLINE_ALLOW_BETA", "maybe")).status,
        2
    );
}

#[test]
fn a_flag_beats_a_variable() {
    let host = Host::ethernet();
    let remote =
        |args| run(on(&host, args).env("FI_PROVIDER", "udp;ofi_rxd")).json()["remote"].clone();
    assert_eq!(remote("info --json")["provider"], "udp");
    assert_eq!(remote("info --json -p sockets")["provider"], "sockets");
}

#[test]
fn warnings_show_by_default_and_the_log_level_follows_the_variables() {
    let host = Host::with("mlx5_0", INFINIBAND);
    host.unplug("mlx5_0");
    let log =
        |variables: &[(&str, &str)]| run(on(&host, "info").envs(variables.iter().copied())).stderr;
    assert_eq!(log(&[]).lines().count(), 1);
    assert!(log(&[]).contains("mlx5_0 port 1 is down"));
    assert!(log(&[("FI_PROPVIDER", "tcp")]).contains("did you mean FI_PROVIDER?"));
    assert!(log(&[("FI_LOG_LEVEL", "Debug")]).contains("DEBUG"));
    assert_eq!(
        log(&[("FI_LOG_LEVEL", "trace")]),
        log(&[("TAUTLINE_LOG", "INFO")])
    );
    assert_eq!(log(&[("FI_LOG_LEVEL", "nonsense")]), log(&[]));
    assert_eq!(
        log(&[("TAUTLINE_LOG", "off"), ("FI_LOG_LEVEL", "debug")]),
        ""
    );
    assert!(log(&[("TAUTLINE_LOG", "loud")]).contains("use off, error"));
}

#[test]
fn a_provider_that_has_never_run_says_so() {
    assert!(
        run(&mut command("providers gni"))
            .stdout
            .contains("never run")
    );
    assert!(
        run(&mut on(&Host::bare(), "info -p gni"))
            .stdout
            .contains("never been run")
    );
}

#[test]
fn providers_filters_and_compares() {
    let all = run(&mut command("providers --json")).json();
    let priorities = all["providers"].as_array().unwrap().iter();
    assert!(
        priorities
            .map(|p| p["priority"].as_u64().unwrap())
            .is_sorted_by(|a, b| a > b)
    );

    let names = |args| run(&mut command(args)).provider_names();
    assert_eq!(
        names("providers --json opx psm2 tcp --status stable -c kernel_bypass"),
        ["psm2"]
    );
    assert_eq!(names("providers --json opx,PSM2 --profile rpc"), ["psm2"]);
    assert_eq!(run(&mut command("providers -c hmem")).status, 0);
    assert_eq!(
        run(&mut command("providers tcp -c kernel_bypass")).status,
        61
    );
    assert!(
        run(&mut command("providers tpc"))
            .stderr
            .contains("did you mean `tcp`?")
    );

    let compared = run(&mut command("providers opx psm2")).stdout;
    let row = compared
        .lines()
        .find(|line| line.starts_with("wait_fd"))
        .unwrap();
    assert_eq!(
        row.split_whitespace().collect::<Vec<_>>(),
        ["wait_fd", "no", "yes"]
    );
}

#[test]
fn the_manuals_provider_page_is_current() {
    assert!(
        run(&mut command("providers --markdown")).stdout == include_str!("../../docs/providers.md"),
        "run `cargo run -p tautline-cli -- providers --markdown > docs/providers.md`"
    );
}

#[test]
fn devices_shows_what_the_vendors_tools_would() {
    let host = Host::with("hfi1_0", OMNI_PATH);
    host.netdev_on("class/infiniband/hfi1_0/device", "ib0");
    host.set("class/infiniband/hfi1_0/ports/1/vl2mtu/0", "10240");
    let devices = run(&mut on(&host, "devices --json -d ib0")).json();
    assert_eq!(devices["devices"].as_array().unwrap().len(), 2);
    let expected = json!({
        "name": "hfi1_0", "port": 1, "fabric": "Omni-Path", "state": "active", "rate_mbps": 100_000,
        "lid": "7", "gid": "fe80:0000:0000:0000:0011:7501:0109:6a3c", "mtu": 10240, "numa_node": 0,
        "netdevs": ["ib0"], "counters": { "port_xmit_data": 1234 },
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&devices["devices"][0][key], value, "{key}");
    }
    let text = run(&mut on(&host, "devices")).stdout;
    for part in [
        "hfi1_0 port 1 (Omni-Path)",
        "100 Gb/s",
        "10240",
        "ib0",
        "1234",
        "eth0",
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    assert_eq!(
        run(&mut on(&Host::slingshot(), "devices --json")).json()["devices"][0]["nid"],
        "0x2a"
    );
}

#[test]
fn completions_and_man_pages_cover_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            run(command("completions").arg(shell))
                .stdout
                .contains("allow-beta")
        );
    }
    assert!(
        run(&mut command("man"))
            .stdout
            .contains("TAUTLINE_PROVIDER")
    );
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(run(command("man --dir").arg(dir.path())).status, 0);
    let page = std::fs::read_to_string(dir.path().join("tautline-info.1")).unwrap();
    assert!(page.contains("sysroot"));
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for args in [
        "providers",
        "info -d lo",
        "devices --json",
        "completions bash",
        "man",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let run = run(command(args)
            .stdout(Stdio::from(writer))
            .env("TAUTLINE_LOG", "off"));
        assert_eq!((run.status, &*run.stderr), (0, ""), "{args}");
    }
}

#[test]
fn no_name_steers_the_terminal() {
    let host = Host::with("mlx\x1b[2J\u{9b}", INFINIBAND);
    for args in ["info", "devices", "devices --json", "info -d absent"] {
        let Run { stdout, stderr, .. } = run(&mut on(&host, args));
        let said = stdout + &stderr;
        assert!(said.contains("[2J"), "{args}: {said}");
        assert!(!said.contains(['\x1b', '\u{9b}']), "{args}: {said:?}");
    }
}
