//! What the validator accepts, and what it says of the rest.

use tautline_specs::{Errors, Source, Spec, builtin_source, builtins, check, check_one};

/// Nine lines.
const HEAD: &str = r#"format = 1
name = "acme"
summary = "A test"
status = "beta"
priority = 1
wire_id = 200
tested_on = "nothing"
caps = ["msg", "rma"]
link = { reliable = true, ordered = true }
"#;

/// Sound layouts for rings to refer to.
const PARTS: &str = r#"
enums.wide = { big = 256 }
entries.odd = { size = 12, endian = "big", fields = [] }
entries.e = { size = 16, endian = "big", fields = [
  { name = "bit", offset = 0, size = 1, bits = "0" },
  { name = "nibble", offset = 0, size = 1, bits = "7:4" },
  { name = "across", offset = 7, size = 2 },
  { name = "far", offset = 9, size = 1 },
  { name = "blob", offset = 10, bytes = 6 },
] }
blocks.b = { endian = "big", registers = [
  { name = "status", offset = 0, size = 4, access = "read_only" },
  { name = "bare", offset = 4, size = 4, access = "write_only" },
  { name = "bell", offset = 8, size = 4, access = "write_only", before = ["dma_write"] },
  { name = "two", offset = 12, size = 4, access = "write_only", before = ["dma_write"], fields = [{ name = "a", bits = "0" }, { name = "b", bits = "9:1" }] },
] }
"#;

fn parse(text: &str) -> Result<Spec, Errors> {
    check_one(Source::new("acme.toml", text))
}

/// Expects exactly one error, at the `^` in `text`.
#[track_caller]
fn refused(text: &str, cause: &str) {
    let errors = parse(&text.replace('^', "")).expect_err(text);
    let [error] = &errors.diagnostics[..] else {
        panic!("expected `{cause}` alone, got:\n{errors}");
    };
    assert!(
        error.message.contains(cause),
        "expected `{cause}`, got: {error}"
    );
    assert_eq!(
        Some(error.at.span.start),
        text.find('^'),
        "misplaced: {error}"
    );
}

#[test]
fn the_built_in_specs_are_sound_and_named_after_their_files() {
    let specs = builtins().unwrap_or_else(|errors| panic!("{errors}"));
    assert!(specs.is_sorted_by(|a, b| a.priority > b.priority));
    for spec in specs {
        assert_eq!(
            spec.name.at.source.path(),
            format!("specs/{}.toml", spec.name)
        );
    }
}

#[test]
fn characters_that_look_right_are_named() {
    for (good, bad, cause) in [
        ("format = 1", "format =\u{a0}1", "U+00A0"),
        ("format = 1", "format\u{200b} = 1", "U+200B"),
        ("\"acme\"", "\u{201c}acme\u{201d}", "U+201C"),
        ("\n", "\r", "save the file with LF or CRLF"),
    ] {
        let errors = parse(&HEAD.replace(good, bad)).unwrap_err();
        assert_eq!(errors.diagnostics.len(), 1, "{errors}");
        assert!(errors.to_string().contains(cause), "{errors}");
    }
}

#[test]
fn faults_in_the_head() {
    for (good, bad, cause) in [
        ("format = 1", "format = ^2", "reads format 1, not format 2"),
        ("format = 1", "^", "missing key `format`"),
        ("\"acme\"", "^\"Acme\"", "lower-case"),
        ("\"beta\"", "^\"Beta\"", "did you mean `beta`?"),
        ("\"A test\"", "^\" \"", "is empty"),
        ("\"A test\"", "^\"\\u001b[2J\"", "control character"),
        ("priority = 1", "priority = ^-1", "from 0 to 4294967295"),
        (
            "priority = 1",
            "priority = ^\"1\"",
            "expected an integer for `priority`, found a string",
        ),
        ("200", "^256", "from 1 to 255"),
        ("\"rma\"", "^\"rdma\"", "did you mean `rma`?"),
        ("\"rma\"", "^\"msg\"", "listed twice"),
        (
            "ordered = true",
            "ordered = true, ^orderd = true",
            "unknown key `orderd`",
        ),
        (
            "wire_id = 200",
            "wire_id = 200\n^wire_id = 2",
            "not valid TOML: duplicate key",
        ),
    ] {
        refused(&HEAD.replace(good, bad), cause);
    }
}

#[test]
fn faults_in_fields() {
    for (field, cause) in [
        (
            r#"{ name = ^"b", offset = 0, size = 1, bits = "0" }"#,
            "overlaps `a` in byte 0",
        ),
        (
            r#"{ name = ^"b", offset = 0, size = 2, bits = "8" }"#,
            "overlaps `a` in byte 0",
        ),
        (
            r#"{ name = ^"b", offset = 0, bytes = 2, view = "v" }"#,
            "overlaps `a`",
        ),
        (
            r#"{ name = ^"b", offset = 15, size = 2 }"#,
            "ends at byte 16, and `x` has bytes 0 to 15",
        ),
        (r#"{ name = ^"a", offset = 1, size = 1 }"#, "used twice"),
        (
            r#"{ name = ^"with_a", offset = 1, size = 1 }"#,
            "the same Rust name",
        ),
        (
            r#"{ name = ^"size", offset = 1, size = 1 }"#,
            "generated code needs",
        ),
        (
            r#"{ name = ^"self", offset = 1, size = 1 }"#,
            "Rust reserves",
        ),
        (r#"{ name = "b", offset = 1, size = ^9 }"#, "from 1 to 8"),
        (
            r#"{ name = "b", offset = 1, size = 1, bits = ^"8" }"#,
            "the word has bits 7:0",
        ),
        (
            r#"{ name = "b", offset = 1, size = 1, bits = ^"1:3" }"#,
            r#"write "3:1""#,
        ),
        (
            r#"{ name = "b", offset = 1, size = 1, bits = ^"1..3" }"#,
            "not a bit range",
        ),
        (
            r#"{ name = "b", offset = 1, size = 1, enum = ^"wide" }"#,
            "needs 9 bits",
        ),
        (
            r#"{ name = "b", offset = 1, size = 2, enum = ^"wid" }"#,
            "did you mean `wide`?",
        ),
        (
            r#"{ name = "b", offset = 1, bytes = 2, enum = ^"wide" }"#,
            "cannot be an enum",
        ),
        (
            r#"{ name = "b", offset = 1, bytes = 2, endian = ^"big" }"#,
            "has no byte order",
        ),
        (
            r#"{ name = "b", bit = ^8, width = 2 }"#,
            "little-endian order",
        ),
        (
            r#"{ name = "b", bit = ^9, width = 64, endian = "little" }"#,
            "at most 8 bytes",
        ),
        (
            r#"^{ name = "b", offset = 1, size = 1, bytes = 1 }"#,
            "position is unclear",
        ),
    ] {
        let first = r#"{ name = "a", offset = 0, size = 1 }"#;
        refused(
            &format!(
                r#"{HEAD}{PARTS}entries.x = {{ size = 16, endian = "big", fields = [{first}, {field}] }}"#
            ),
            cause,
        );
    }
}

#[test]
fn faults_in_registers_and_type_names() {
    for (register, cause) in [
        (
            r#"name = ^"r", offset = 2, size = 2, access = "read_only""#,
            "overlaps `a`",
        ),
        (
            r#"name = ^"a", offset = 4, size = 4, access = "read_only""#,
            "used twice",
        ),
        (
            r#"name = "r", offset = ^4, size = 8, access = "read_only""#,
            "multiple of 8",
        ),
        (
            r#"name = "r", offset = 12, size = ^3, access = "read_only""#,
            "1, 2, 4 or 8",
        ),
        (
            r#"name = "r", offset = 4, size = 4, access = ^"ro""#,
            "expected one of: read_only",
        ),
        (
            r#"name = "r", offset = 4, size = 4, access = "read_only", before = ^["dma_read"]"#,
            "use `after`",
        ),
        (
            r#"name = "r", offset = 4, size = 4, access = "read_only", after = [^"mfence"]"#,
            "unknown barrier",
        ),
        (
            r#"name = "r", offset = 4, size = 1, access = "read_only", fields = [{ name = "f", bits = ^"8" }]"#,
            "out of range",
        ),
    ] {
        let first = r#"{ name = "a", offset = 0, size = 4, access = "read_only" }"#;
        refused(
            &format!(
                r#"{HEAD}blocks.x = {{ endian = "big", registers = [{first}, {{ {register} }}] }}"#
            ),
            cause,
        );
    }
    refused(
        &format!("{HEAD}enums.x = {{ a = 1, ^b = 1 }}"),
        "both have the value 1",
    );
    refused(
        &format!("{HEAD}enums.^provider = {{}}"),
        "generated code needs",
    );
    refused(
        &format!("{HEAD}enums.a1 = {{}}\nenums.^a_1 = {{}}"),
        "the same Rust name",
    );
}

#[test]
fn faults_in_rings() {
    let out = r#"entry = "e", direction = "to_device", ownership = { by = "driver" }"#;
    let bell =
        |register: &str| format!(r#"{out}, doorbell = {{ block = "b", register = {register} }}"#);
    let owned = |by: &str| format!(r#"entry = "e", ownership = {by}"#);
    for (ring, cause) in [
        (
            r#"entry = ^"odd", ownership = { by = "index" }"#.to_owned(),
            "multiple of 8",
        ),
        (
            owned(r#"{ by = ^"phaze", field = "bit", first = 1 }"#),
            "did you mean `phase`?",
        ),
        (
            owned(r#"{ by = "phase", field = ^"nibble", first = 1 }"#),
            "needs one",
        ),
        (
            owned(r#"{ by = "phase", field = "bit", first = 1, ^last = 1 }"#),
            "unknown key `last`",
        ),
        (
            owned(r#"{ by = "sequence", field = "nibble", first = 1, last = ^16 }"#),
            "from 2 to 15",
        ),
        (
            owned(r#"{ by = "sequence", field = ^"across", first = 1, last = 9 }"#),
            "one load",
        ),
        (
            owned(r#"{ by = "sequence", field = ^"blob", first = 1, last = 9 }"#),
            "byte array",
        ),
        (
            owned(
                r#"{ by = "owner_bit", field = "bit", invalid = ^{ field = "far", value = 1 } }"#,
            ),
            "same 8 bytes",
        ),
        (owned(r#"^{ by = "driver" }"#), "to_device"),
        (
            owned(r#"^{ by = "nonzero", field = "far" }"#),
            "from_device",
        ),
        (owned(r#"^{ by = "index" }, spare = 1"#), "takes no"),
        (
            owned(r#"{ by = "index" }, variable = ^{ slot = 64 }"#),
            "variable-length",
        ),
        (
            owned(r#"{ by = "owner_bit", field = "bit" }, write_only = ^true"#),
            "to_device",
        ),
        (
            format!("{out}, variable = {{ slot = ^8 }}"),
            "hold the entry's 16 bytes",
        ),
        (bell(r#"^"status""#), "must be writable"),
        (bell(r#"^"bare""#), r#"add "dma_write""#),
        (
            bell(r#"^"bell""#) + ", write_only = true",
            r#"add "wc_flush""#,
        ),
        (bell(r#""bell", offset_unit = ^3"#), "power of two"),
        (
            bell(r#""two""#).replace("doorbell = ", "doorbell = ^"),
            "missing key `field`",
        ),
    ] {
        refused(&format!("{HEAD}{PARTS}rings.r = {{ {ring} }}"), cause);
    }
}

#[test]
fn all_faults_come_at_once_in_file_order_and_none_is_an_echo() {
    let layouts = r#"[entries.x]
size = 8
endian = "little"
fields = [{ name = "é", offset = 0, size = 0 }]
[rings.r]
entry = "x"
ownership = { by = "owner_bit", field = "é" }
colour = "red"
"#;
    let text = format!("\u{feff}{}{layouts}", HEAD.replace("200", "0")).replace('\n', "\r\n");
    let errors = parse(&text).unwrap_err();
    let places: Vec<_> = errors
        .diagnostics
        .iter()
        .map(|error| error.at.to_string())
        .collect();
    assert_eq!(
        places,
        [
            "acme.toml:6:11",
            "acme.toml:13:20",
            "acme.toml:13:44",
            "acme.toml:17:1"
        ]
    );
}

#[test]
fn files_may_not_share_a_name_or_a_priority() {
    let errors = check(["a.toml", "b.toml"].map(|path| Source::new(path, HEAD))).unwrap_err();
    assert_eq!(
        errors.to_string(),
        "b.toml:2:8: two specs have this name; each needs its own (the other is at a.toml:2:8)\n\
         b.toml:5:12: two specs have this priority; each needs its own (the other is at a.toml:5:12)"
    );
}

/// A spec with only the keys that are never inherited, and then `rest`.
fn heir(name: &str, priority: u32, parent: &str, rest: &str) -> Source {
    let own = HEAD[..HEAD.find("caps").unwrap()].replace("acme", name);
    let own = own.replace("priority = 1", &format!("priority = {priority}"));
    Source::new(name, format!("{own}inherits = \"{parent}\"\n{rest}"))
}

#[test]
fn a_spec_inherits_and_amends() {
    let parent = Source::new("acme", format!("{HEAD}limits = {{ a = 1, b = 2 }}{PARTS}"));
    let changes = r#"caps = { add = ["wait_fd"], remove = ["rma"] }
        link.ordered = false
        limits.b = 3"#;
    let specs = check([
        heir("grandchild", 3, "child", ""),
        heir("child", 2, "acme", changes),
        parent,
    ])
    .unwrap();
    let spec = &specs[0];
    assert_eq!(
        (&*spec.name, spec.priority, spec.inherits.as_deref()),
        ("grandchild", 3, Some("child"))
    );
    assert_eq!(
        spec.caps.iter().map(|cap| cap.name).collect::<Vec<_>>(),
        ["msg", "wait_fd"]
    );
    assert_eq!((spec.link.reliable, spec.link.ordered), (true, false));
    let limits: Vec<_> = spec
        .limits
        .iter()
        .map(|(name, value)| (&**name, *value))
        .collect();
    assert_eq!((limits, spec.entries.len()), (vec![("a", 1), ("b", 3)], 2));

    let of_built_in = check_one(heir("clone", 1, "mlx5-direct", "")).unwrap();
    assert!(
        of_built_in
            .entries
            .iter()
            .any(|entry| &*entry.name == "completion")
    );
}

#[test]
fn faults_in_inheritance() {
    let message = |sources: Vec<Source>| check(sources).unwrap_err().to_string();
    assert_eq!(
        message(vec![heir("a", 1, "mlx5-dirct", "")]),
        "a:8:12: unknown spec `mlx5-dirct`; did you mean `mlx5-direct`?"
    );
    assert!(
        message(vec![heir("a", 1, "b", ""), heir("b", 2, "a", "")])
            .contains("`a` ends up inheriting from itself")
    );

    // A parent's fault is reported once, in its own file.
    let parent = Source::new("acme", HEAD.replace("\"rma", "\"magic"));
    let errors = message(vec![
        heir("a", 2, "acme", ""),
        heir("b", 3, "acme", ""),
        parent,
    ]);
    assert!(
        errors.starts_with("acme:8:16: unknown capability") && errors.lines().count() == 1,
        "{errors}"
    );
}

#[test]
fn oversized_input_is_refused() {
    let message = |text: String| parse(&text).unwrap_err().to_string();
    assert!(message("#".repeat(Source::MAX_LEN + 1)).contains("at most 256 KiB"));
    assert!(message(format!("a = [{}]", "1,".repeat(513))).contains("at most 512 items"));
    assert!(message(format!("a = {}", "[".repeat(100_000))).contains("not valid TOML"));
    let errors = parse(
        &(0..500)
            .map(|n| format!("key{n} = 1\n"))
            .collect::<String>(),
    )
    .unwrap_err();
    assert_eq!(
        (errors.diagnostics.len(), errors.truncated),
        (Errors::MAX, true)
    );
}

#[test]
fn a_message_is_one_printable_line_whatever_a_name_holds() {
    let errors = parse(&format!(r#"{HEAD}limits."a\n\u001b" = -1"#)).unwrap_err();
    assert_eq!(errors.diagnostics.len(), 2);
    assert!(
        errors
            .diagnostics
            .iter()
            .all(|error| !error.message.contains(char::is_control)),
        "{errors}"
    );
}

#[test]
fn no_damage_to_a_real_spec_causes_a_panic() {
    let source = builtin_source("mlx5-direct").unwrap();
    let words: Vec<_> = source.text().split_inclusive([' ', ',', '\n']).collect();
    let odd = [
        "0",
        "1",
        "7",
        "64",
        "65536",
        "18446744073709551615",
        "-1",
        "\"\"",
        "\"é\"",
        "[]",
        "{}",
        "true",
    ];
    let values: Vec<_> = (1..words.len())
        .filter(|&at| words[at - 1] == "= ")
        .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut refusals = 0;
    for _ in 0..300 {
        let mut damaged: Vec<_> = words.iter().map(ToString::to_string).collect();
        for _ in 0..3 {
            let at = *random.choice(&values).unwrap();
            damaged[at] = format!(
                "{}{}",
                random.choice(odd).unwrap(),
                &words[at][words[at].len() - 1..]
            );
        }
        if let Err(errors) = parse(&damaged.concat()) {
            assert!(errors.to_string().starts_with("acme.toml:"));
            refusals += 1;
        }
    }
    assert!(refusals > 200, "only {refusals} were refused");
}

#[test]
fn a_stored_heir_may_name_what_its_parent_has_dropped() {
    let heir = |parent: &str, rest: &str| {
        let text = format!(
            "format = 1\nname = 'heir'\ninherits = '{parent}'\nsummary = 'x'\nstatus = 'beta'\n\
             priority = 1\nwire_id = 200\ntested_on = 'x'\n{rest}"
        );
        let spec = tautline_specs::check_one(Source::new("heir.toml", text)).unwrap();
        Vec::from_iter(spec.entries.iter().map(|entry| entry.name.to_string()))
    };
    let field = "[entries.own]\nsize = 1\nendian = 'little'\nfields = [{ name = 'step', offset = 0, size = 1, enum = 'step' }]";
    assert!(heir("verbs", field).contains(&"own".into()));
    for (parent, entry) in [
        ("tcp", "hello"),
        ("shm", "hello"),
        ("xdp", "netlink"),
        ("cxi-direct", "locator"),
    ] {
        let ring = format!(
            "[rings.own]\nentry = '{entry}'\ndirection = 'to_device'\nownership = {{ by = 'driver' }}"
        );
        assert!(heir(parent, &ring).contains(&entry.into()));
        assert!(!heir(parent, "").contains(&entry.into()));
    }
}
