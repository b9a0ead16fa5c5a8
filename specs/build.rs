//! Embeds every `NAME.toml` beside this file, so that adding a spec edits no list.

use std::{env, error::Error, fmt::Write, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=.");
    let mut names = Vec::new();
    for file in fs::read_dir(".")? {
        let file = file?.file_name().to_string_lossy().into_owned();
        if let Some(name) = file.strip_suffix(".toml")
            && name != "Cargo"
            && !name.starts_with('.')
        {
            names.push(name.to_owned());
        }
    }
    names.sort();

    let mut table = String::from("&[\n");
    for name in names {
        let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/", {name:?}, ".toml")"#);
        writeln!(table, "({name:?}, include_str!({path})),")?;
    }
    table.push(']');
    fs::write(Path::new(&env::var("OUT_DIR")?).join("builtin.rs"), table)?;
    Ok(())
}
