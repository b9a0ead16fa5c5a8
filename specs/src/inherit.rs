//! `inherits = "NAME"`: a spec starts from another's keys.

use crate::diagnostic::{Sink, quoted};
use crate::reader::Value;
use crate::tree::{Data, Node};
use crate::{builtin, builtin_source, caps, retired};

/// What makes a provider itself, and so is never taken from its parent.
const OWN_KEYS: &[&str] = &[
    "format",
    "name",
    "summary",
    "status",
    "priority",
    "wire_id",
    "tested_on",
];

const MAX_ANCESTORS: usize = 8;

/// Merges `root` with its ancestors, which are sought among the files `given` and then the built-in
/// specs.
pub(crate) fn resolve(root: &Node, given: &[Node], errors: &Sink) -> Option<Node> {
    let mut lineage = vec![root.clone()];
    while let Some(reference) = lineage.last()?.get("inherits") {
        let reference = Value::new("inherits", reference, errors);
        let parent = find(reference, given)?;
        if lineage.iter().any(|heir| name_of(heir) == name_of(&parent)) {
            let parent = quoted(reference.string()?);
            return reference.refuse(format!("{parent} ends up inheriting from itself"));
        }
        if lineage.len() > MAX_ANCESTORS {
            return reference.refuse(format!("a spec may have at most {MAX_ANCESTORS} ancestors"));
        }
        lineage.push(parent);
    }
    let retired = retired::needed_by(&lineage, errors);
    lineage
        .into_iter()
        .chain(retired)
        .rev()
        .reduce(|parent, child| merge(parent, child, errors))
}

fn name_of(root: &Node) -> Option<&str> {
    root.get("name")?.as_text()
}

fn find(reference: Value, given: &[Node]) -> Option<Node> {
    let name = reference.string()?;
    if let Some(parent) = given.iter().find(|root| name_of(root) == Some(name)) {
        return Some(parent.clone());
    }
    let Ok(source) = builtin_source(name) else {
        let mut known: Vec<&str> = builtin::names().collect();
        known.extend(given.iter().filter_map(name_of));
        reference
            .errors
            .unknown(reference.at(), "spec", name, known);
        return None;
    };
    Node::parse(source, reference.errors)
}

/// The child's keys win. Top-level tables merge item by item; anything else is replaced whole.
fn merge(parent: Node, mut child: Node, errors: &Sink) -> Node {
    let (Data::Table(inherited), Data::Table(own)) = (parent.data, &mut child.data) else {
        return child;
    };
    for (key, inherited) in inherited {
        if OWN_KEYS.contains(&&*key) {
            continue;
        }
        let Some((_, value)) = own.iter_mut().find(|(own, _)| **own == *key) else {
            own.push((key, inherited));
            continue;
        };
        match (inherited.data, &mut value.data) {
            (Data::List(caps), Data::Table(_)) if &*key == "caps" => {
                value.data = Data::List(amend_caps(caps, value, errors));
            }
            (Data::Table(mut items), Data::Table(own)) => {
                items.retain(|(name, _)| own.iter().all(|(own, _)| **own != **name));
                own.splice(..0, items);
            }
            _ => {}
        }
    }
    child
}

/// Applies `caps = { add = [..], remove = [..] }` to the parent's list.
fn amend_caps(mut list: Vec<Node>, changes: &Node, errors: &Sink) -> Vec<Node> {
    Value::new("caps", changes, errors).table(|table| {
        table.optional("add");
        let removed = table.optional("remove").and_then(caps::read_list)?;
        list.retain(|cap| removed.iter().all(|gone| cap.as_text() != Some(gone.name)));
        Some(())
    });
    if let Some(added) = changes.get("add")
        && Value::new("add", added, errors).list().is_some()
        && let Data::List(added) = &added.data
    {
        list.retain(|cap| added.iter().all(|again| again.as_text() != cap.as_text()));
        list.extend(added.iter().cloned());
    }
    list
}
