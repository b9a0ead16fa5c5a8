//! From text to checked specs.

use crate::diagnostic::Sink;
use crate::reader::Value;
use crate::tree::{Data, Node};
use crate::{Errors, Source, Spec, builtin, inherit};

/// Checks each spec, and that no two share a name or a priority. Returns them in the order given.
///
/// # Errors
///
/// Every fault in any of them.
pub fn check(sources: impl IntoIterator<Item = Source>) -> Result<Vec<Spec>, Errors> {
    let errors = Sink::default();
    let roots: Vec<_> = sources
        .into_iter()
        .filter_map(|source| Node::parse(source, &errors))
        .collect();
    check_distinct(&roots, &errors);
    let specs = roots
        .iter()
        .filter_map(|root| inherit::resolve(root, &roots, &errors))
        .filter_map(|root| Spec::read(Value::new("spec", &root, &errors)))
        .collect();
    errors.finish().map(|()| specs)
}

/// Checks one spec.
///
/// # Errors
///
/// Every fault in it.
pub fn check_one(source: Source) -> Result<Spec, Errors> {
    check([source]).map(|mut specs| specs.remove(0))
}

/// Works on the trees, so that a clash is reported even between specs with other faults.
fn check_distinct(roots: &[Node], errors: &Sink) {
    for key in ["name", "priority"] {
        let values: Vec<_> = roots.iter().filter_map(|root| root.get(key)).collect();
        for (index, value) in values.iter().enumerate() {
            let first = values[..index]
                .iter()
                .find(|other| match (&other.data, &value.data) {
                    (Data::Text(a), Data::Text(b)) => a == b,
                    (Data::Integer(Some(a)), Data::Integer(Some(b))) => a == b,
                    _ => false,
                });
            if let Some(first) = first {
                let message = format!("two specs have this {key}; each needs its own");
                errors.clash(&value.at, &first.at, message);
            }
        }
    }
}

/// Every built-in spec in selection order: highest priority first.
///
/// # Errors
///
/// Every fault in the files under `specs/`.
pub fn builtins() -> Result<Vec<Spec>, Errors> {
    let mut specs = check(builtin::sources())?;
    specs.sort_by_key(|spec| std::cmp::Reverse(spec.priority));
    Ok(specs)
}
