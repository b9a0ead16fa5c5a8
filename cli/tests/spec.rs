//! `spec check` and `spec show`, through the binary.

use std::{fs, process::Command};

use serde_json::{Value, json};

const GOOD: &str = r#"format = 1
name = "acme"
summary = "A test"
status = "beta"
priority = 1
wire_id = 200
tested_on = "nothing"
caps = ["msg"]
link = { reliable = true, ordered = true }

[entries.header]
size = 16
endian = "big"
fields = [
  { name = "count", offset = 0, size = 2, bits = "11:0" },
  { name = "small", offset = 2, size = 2, bits = "11:0", endian = "little", view = "short" },
  { name = "data", offset = 4, bytes = 12 },
]
"#;

/// Runs `tautline spec ARGS` beside a good and a bad spec. Returns its status, output and errors.
fn spec(args: &str) -> (i32, String, String) {
    let folder = tempfile::tempdir().unwrap();
    let bad = GOOD
        .replace("offset = 4", "offset = 1")
        .replace("status", "state");
    for (name, text) in [
        ("good.toml", GOOD),
        ("bad.toml", &bad),
        ("Cargo.toml", "[package]"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_tautline"));
    let output = command
        .current_dir(&folder)
        .arg("spec")
        .args(args.split(' '))
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn check_passes_a_sound_file_once_and_skips_a_manifest() {
    let (status, stdout, _) = spec("check Cargo.toml good.toml ./good.toml");
    assert_eq!((status, &*stdout), (0, "good.toml: ok (acme)\n"));
}

#[test]
fn check_reports_every_fault_of_every_file() {
    let (status, stdout, stderr) = spec("check good.toml bad.toml absent.toml");
    assert_eq!((status, &*stdout), (2, ""));
    for expected in [
        "cannot read absent.toml",
        "missing key `status`",
        "unknown key `state`",
        "two specs have this priority",
        "field `data` overlaps `count` in byte 1",
        "--> bad.toml:17:12",
        "found 6 faults",
    ] {
        assert!(stderr.contains(expected), "no `{expected}` in:\n{stderr}");
    }
}

#[test]
fn check_gives_places_as_json() {
    let (status, stdout, _) = spec("check bad.toml --json");
    let result: Value = serde_json::from_str(&stdout).unwrap();
    let overlap = &result["errors"][2];
    assert_eq!((status, &result["ok"]), (2, &json!(false)));
    assert_eq!(
        [
            &overlap["line"],
            &overlap["column"],
            &overlap["other"]["line"]
        ],
        [17, 12, 15]
    );
}

#[test]
fn show_draws_bits_in_memory_order() {
    let picture = "
      0-3  ....aaaa aaaaaaaa ???????? ....????
     4-15  cccccccc cccccccc cccccccc cccccccc
  view short:
      0-3  ........ ........ bbbbbbbb ....bbbb
";
    let (status, stdout, _) = spec("show good.toml");
    assert!(status == 0 && stdout.contains(picture), "{stdout}");
}

#[test]
fn show_finds_built_in_specs_by_name() {
    let shown: Value = serde_json::from_str(&spec("show MLX5-direct --json").1).unwrap();
    let qpn = &shown["entries"][0]["fields"][3];
    assert_eq!(
        [&qpn["name"], &qpn["width"], &qpn["endian"]],
        [&json!("qpn"), &json!(24), &json!("big")]
    );

    assert_eq!(shown["select"]["fabrics"], json!(["infiniband", "roce"]));
    assert!(spec("show psm3").1.contains("needs      PSM3_MULTI_EP=1"));

    let (status, _, stderr) = spec("show mlx5direct");
    assert!(
        status == 2 && stderr.contains("did you mean `mlx5-direct`?"),
        "{stderr}"
    );
}

#[test]
fn the_manuals_example_is_sound() {
    let manual = include_str!("../../docs/spec-format.md");
    let example = manual
        .split("```")
        .find_map(|block| block.strip_prefix("toml"))
        .unwrap();
    tautline_specs::check_one(tautline_specs::Source::new("example", example)).unwrap();
}
