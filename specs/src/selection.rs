//! `[select]`: which devices a provider serves, and what it needs of the host.

use crate::reader::{Table, Value};

/// The fabrics that a spec can name. `tautline_hw::Fabric` has a variant for each.
const FABRICS: [&str; 14] = [
    "memory",
    "slingshot",
    "efa",
    "omni_path",
    "infiniband",
    "true_scale",
    "roce",
    "iwarp",
    "usnic",
    "aries",
    "blue_gene",
    "ethernet",
    "ip",
    "loopback",
];

/// What selection knows of a provider, besides its priority, status and capabilities.
#[derive(Clone, Debug)]
pub struct Selection {
    /// The fabrics that it serves, best first.
    pub fabrics: Vec<&'static str>,
    /// Further fabrics, which it serves only when the user names it.
    pub fabrics_if_named: Vec<&'static str>,
    /// The PCI ids and kernel drivers that it is limited to; empty for any.
    pub hardware: Vec<String>,
    /// The Cargo feature that builds it.
    pub feature: Option<String>,
    /// The path of a built-in provider's driver in `tautline-providers`.
    pub driver: Option<String>,
    /// The shared library that it loads when opened.
    pub library: Option<String>,
    /// Whether it is opened beside a better provider, to reach peers that lack that one.
    pub fallback: bool,
    /// Whether opening it can interrupt the device's other traffic.
    pub intrusive: bool,
    /// The environment that it needs.
    pub variables: Vec<Variable>,
}

/// An environment variable that a provider needs.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Its name.
    pub name: String,
    /// The value it should have, if only one will do.
    pub value: Option<String>,
    /// What it is for, or who sets it.
    pub why: String,
}

impl Default for Selection {
    /// A provider that needs no device.
    fn default() -> Self {
        Self {
            fabrics: vec!["memory"],
            fabrics_if_named: Vec::new(),
            hardware: Vec::new(),
            feature: None,
            driver: None,
            library: None,
            fallback: false,
            intrusive: false,
            variables: Vec::new(),
        }
    }
}

impl Selection {
    pub(crate) fn read(table: &mut Table) -> Option<Self> {
        let listed = table.required("fabrics");
        let fabrics = items(listed, fabric);
        if let Some(listed) = listed
            && listed
                .list()
                .is_some_and(|mut items| items.next().is_none())
        {
            listed.error("`fabrics` is empty; a provider without a device serves \"memory\"");
        }
        Some(Self {
            fabrics,
            fabrics_if_named: items(table.optional("fabrics_if_named"), fabric),
            hardware: items(table.optional("hardware"), hardware),
            feature: table.optional("feature").and_then(Value::prose),
            driver: table.optional("driver").and_then(Value::prose),
            library: table.optional("library").and_then(Value::prose),
            fallback: table.optional("fallback").and_then(Value::boolean) == Some(true),
            intrusive: table.optional("intrusive").and_then(Value::boolean) == Some(true),
            variables: items(table.optional("variables"), |v| v.table(Variable::read)),
        })
    }
}

impl Variable {
    fn read(table: &mut Table) -> Option<Self> {
        let name = table.required("name").and_then(|v| {
            let name = v.prose()?;
            if !name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_') {
                return v.refuse("a variable's name has only letters, digits and `_`");
            }
            Some(name)
        });
        let value = table.optional("value").and_then(Value::prose);
        let why = table.required("why").and_then(Value::prose);
        Some(Self {
            name: name?,
            value,
            why: why?,
        })
    }
}

fn items<T>(list: Option<Value>, read: impl Fn(Value) -> Option<T>) -> Vec<T> {
    let items = list.and_then(Value::list).into_iter().flatten();
    items.filter_map(read).collect()
}

fn fabric(value: Value) -> Option<&'static str> {
    value.choice("fabric", &FABRICS.map(|name| (name, name)))
}

fn hardware(value: Value) -> Option<String> {
    let text = value.prose()?;
    let is_id = |part: &str| part.len() == 4 && part.bytes().all(|c| c.is_ascii_hexdigit());
    match text.split_once(':') {
        Some((vendor, device)) if !is_id(vendor) || !is_id(device) => value.refuse(
            "a PCI id is a vendor and a device of four hex digits each, as in \"15b3:101b\"",
        ),
        _ => Some(text),
    }
}

#[cfg(test)]
mod tests {
    use crate::{Source, check};

    #[test]
    fn each_mistake_in_the_table_is_reported_with_its_line() {
        let spec = r#"format = 1
            name = "acme"
            inherits = "tcp"
            summary = "A test"
            status = "beta"
            priority = 1
            wire_id = 128
            tested_on = "nothing"
            [select]
            fabrics = []
            fabrics_if_named = ["omnipath"]
            hardware = ["15b3:1b"]
            variables = [{ name = "A=1", why = "a test" }, { name = "B" }]"#;
        let errors = check([Source::new("acme.toml", spec)])
            .unwrap_err()
            .to_string();
        let expected = [
            (10, "`fabrics` is empty"),
            (11, "omni_path"),
            (12, "four hex digits"),
            (13, "only letters"),
            (13, "missing key `why`"),
        ];
        assert_eq!(errors.lines().count(), expected.len(), "{errors}");
        for (error, (line, cause)) in errors.lines().zip(expected) {
            assert!(error.starts_with(&format!("acme.toml:{line}:")), "{error}");
            assert!(error.contains(cause), "{error}");
        }
    }
}
