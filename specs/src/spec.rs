//! The top level of a spec.

use crate::names::Scope;
use crate::reader::{Table, Value};
use crate::{Block, Capability, Entry, Enum, Field, Name, Ring, Selection, caps};

/// The version of the schema that this crate reads.
const FORMAT: u64 = 1;

/// A provider's descriptor, checked and merged with those it inherits from.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The provider's name.
    pub name: Name,
    /// The spec that this one starts from.
    pub inherits: Option<Name>,
    /// One line on what carries the bytes.
    pub summary: String,
    /// Whether it may be chosen unasked.
    pub status: Status,
    /// Its rank in selection; higher wins.
    pub priority: u32,
    /// Marks its entry in an address. Providers that talk to each other share one.
    pub wire_id: u8,
    /// How it was tested.
    pub tested_on: String,
    /// What it does without the engine's help.
    pub caps: Vec<Capability>,
    /// What the link promises.
    pub link: Link,
    /// Which devices it serves, and what it needs of the host.
    pub select: Selection,
    /// Named sizes and counts.
    pub limits: Vec<(Name, u64)>,
    /// Named values for fields.
    pub enums: Vec<Enum>,
    /// Layouts in memory or on the wire.
    pub entries: Vec<Entry>,
    /// Groups of registers.
    pub blocks: Vec<Block>,
    /// Queues of entries.
    pub rings: Vec<Ring>,
}

/// Whether a provider may be chosen unasked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    /// It may.
    Stable,
    /// Only when named or allowed.
    Beta,
}

impl Status {
    /// Each status, with its word in a spec.
    pub const WORDS: &[(&str, Self)] = &[("stable", Self::Stable), ("beta", Self::Beta)];
}

/// What a link promises about the frames it carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    /// Each arrives exactly once.
    pub reliable: bool,
    /// Those from one sender arrive in the order sent.
    pub ordered: bool,
    /// The link itself drops any that were damaged on the way. By default, a reliable one does.
    pub checked: bool,
}

impl Spec {
    pub(crate) fn read(root: Value) -> Option<Self> {
        root.table(Self::read_table)
    }

    fn read_table(table: &mut Table) -> Option<Self> {
        if let Some(format) = table.required("format")
            && let Some(version) = format.integer::<u64>(0..=u64::MAX)
            && version != FORMAT
        {
            format.error(format!(
                "this Tautline reads format {FORMAT}, not format {version}"
            ));
        }
        let name = table.required("name").and_then(|v| v.name('-'));
        let inherits = table.optional("inherits").and_then(|v| v.name('-'));
        let summary = table.required("summary").and_then(Value::prose);
        let status = table
            .required("status")
            .and_then(|v| v.choice("status", Status::WORDS));
        let priority = table
            .required("priority")
            .and_then(|v| v.integer(0..=u32::MAX.into()));
        let wire_id = table.required("wire_id").and_then(|v| v.integer(1..=255));
        let tested_on = table.required("tested_on").and_then(Value::prose);
        let caps = table.required("caps").and_then(caps::read_list);
        let link = table.required("link").and_then(|v| v.table(Link::read));
        let select = table
            .optional("select")
            .and_then(|v| v.table(Selection::read));
        let limits = table.section("limits", |name, v| {
            Some((name.clone(), v.integer(0..=u64::MAX)?))
        });
        let enums = table.section("enums", Enum::read);
        let entries = table.section("entries", |name, v| Entry::read(name, v, &enums));
        let blocks = table.section("blocks", |name, v| Block::read(name, v, &enums));
        let rings = table.section("rings", |name, v| Ring::read(name, v, &entries, &blocks));

        let mut types = Scope::new(&["provider", "spec"], table.value.errors);
        for name in enums
            .names()
            .chain(entries.names())
            .chain(blocks.names())
            .chain(rings.names())
        {
            types.claim_type(name);
        }
        for block in blocks.valid() {
            for register in &block.registers {
                types.claim_type(&block.type_of(register));
            }
        }

        Some(Self {
            name: name?,
            inherits,
            summary: summary?,
            status: status?,
            priority: priority?,
            wire_id: wire_id?,
            tested_on: tested_on?,
            caps: caps?,
            link: link?,
            select: select.unwrap_or_default(),
            limits: limits.into_valid(),
            enums: enums.into_valid(),
            entries: entries.into_valid(),
            blocks: blocks.into_valid(),
            rings: rings.into_valid(),
        })
    }

    /// Every field in the spec.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        let registers = self.blocks.iter().flat_map(|block| &block.registers);
        let in_entries = self.entries.iter().flat_map(|entry| &entry.fields);
        in_entries.chain(registers.flat_map(|register| &register.fields))
    }
}

impl Link {
    fn read(table: &mut Table) -> Option<Self> {
        let reliable = table.required("reliable").and_then(Value::boolean);
        let ordered = table.required("ordered").and_then(Value::boolean);
        let checked = table.optional("checked").map_or(reliable, Value::boolean);
        Some(Self {
            reliable: reliable?,
            ordered: ordered?,
            checked: checked?,
        })
    }
}
