//! Entries and enums that built-in specs had in an earlier release. A stored spec that inherits from
//! one of those may still name them.

use crate::Source;
use crate::diagnostic::Sink;
use crate::tree::{Data, Node};

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../retired/", $name, ".toml")))),*] };
}

const FILES: [(&str, &str); 5] = files!("cxi-direct", "shm", "tcp", "verbs", "xdp");

/// One more ancestor for a lineage that ends in a built-in spec, if it names something retired there.
pub(crate) fn needed_by(lineage: &[Node], errors: &Sink) -> Option<Node> {
    let eldest = lineage[1..].last()?.get("name")?.as_text()?;
    let (_, text) = FILES.iter().find(|(name, _)| *name == eldest)?;
    let retired = Node::parse(
        Source::new(format!("specs/retired/{eldest}.toml"), *text),
        errors,
    )?;
    let is_needed = [("entries", "entry"), ("enums", "enum")]
        .iter()
        .any(|(table, key)| {
            let Some(Data::Table(items)) = retired.get(table).map(|table| &table.data) else {
                return false;
            };
            items.iter().any(|(name, _)| {
                let defines =
                    |spec: &Node| spec.get(table).and_then(|table| table.get(name)).is_some();
                lineage.iter().any(|spec| names(spec, key, name)) && !lineage.iter().any(defines)
            })
        });
    is_needed.then_some(retired)
}

/// Whether `key = "name"` stands anywhere in `node`.
fn names(node: &Node, key: &str, name: &str) -> bool {
    match &node.data {
        Data::List(items) => items.iter().any(|item| names(item, key, name)),
        Data::Table(items) => items.iter().any(|(own, value)| {
            (&**own == key && value.as_text() == Some(name)) || names(value, key, name)
        }),
        _ => false,
    }
}
