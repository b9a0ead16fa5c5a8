//! The profiles in `profiles/`: what each kind of program needs of a provider.

use crate::diagnostic::Sink;
use crate::reader::{Table, Value};
use crate::tree::Node;
use crate::{Capability, Errors, Name, Source, caps};

/// A named set of required and preferred capabilities and limits.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Its name, as `--profile` takes it.
    pub name: Name,
    /// One line on whom it is for.
    pub summary: String,
    /// Capabilities that the program cannot do without.
    pub required: Vec<Capability>,
    /// Capabilities that it uses if they are there.
    pub preferred: Vec<Capability>,
    /// The least value of each named limit.
    pub limits: Vec<(Name, u64)>,
}

/// The profiles that ship with Tautline.
///
/// # Errors
///
/// Every fault in their file.
pub fn profiles() -> Result<Vec<Profile>, Errors> {
    let errors = Sink::default();
    let source = Source::new(
        "specs/profiles/builtin.toml",
        include_str!("../profiles/builtin.toml"),
    );
    let root = Node::parse(source, &errors);
    let profiles = root.and_then(|root| {
        Value::new("profiles", &root, &errors).table(|table| {
            let list = table.required("profile")?.list()?;
            Some(list.filter_map(|item| item.table(Profile::read)).collect())
        })
    });
    errors.finish().map(|()| profiles.unwrap_or_default())
}

impl Profile {
    fn read(table: &mut Table) -> Option<Self> {
        let name = table.required("name").and_then(|v| v.name('-'));
        let summary = table.required("summary").and_then(Value::prose);
        let required = table.required("required").and_then(caps::read_list);
        let preferred = table.optional("preferred").and_then(caps::read_list);
        let limits = table.section("limits", |name, v| {
            Some((name.clone(), v.integer(0..=u64::MAX)?))
        });
        Some(Self {
            name: name?,
            summary: summary?,
            required: required?,
            preferred: preferred.unwrap_or_default(),
            limits: limits.into_valid(),
        })
    }
}
