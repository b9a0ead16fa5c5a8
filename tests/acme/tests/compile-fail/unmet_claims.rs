struct Boaster;

tautline_transport::driver!(
    Boaster,
    text = r#"
        format = 1
        name = "boaster"
        summary = "Claims what it cannot do"
        status = "beta"
        priority = 1
        wire_id = 200
        tested_on = "never run"
        caps = ["msg", "wait_fd", "rma", "atomic", "hmem"]
        link = { reliable = true, ordered = true }
    "#
);

fn main() {}
