//! TOML as a tree whose nodes remember their file, so that specs can be merged before they are read.

use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::diagnostic::Sink;
use crate::{Location, Name, Source};

/// The most items in a list or table. It bounds the checks that compare every pair.
const MAX_ITEMS: usize = 512;

#[derive(Clone)]
pub(crate) struct Node {
    pub at: Location,
    pub data: Data,
}

#[derive(Clone)]
pub(crate) enum Data {
    Text(String),
    /// `None` if it is negative or needs more than 64 bits.
    Integer(Option<u64>),
    Boolean(bool),
    List(Vec<Node>),
    /// In file order.
    Table(Vec<(Name, Node)>),
    /// A kind of value that no key takes.
    Other(&'static str),
}

impl Node {
    /// Parses a file. Returns nothing if its syntax is wrong, since what follows a slip is guesswork.
    pub fn parse(source: Source, errors: &Sink) -> Option<Self> {
        let source = Arc::new(source);
        let start = Location::new(&source, 0..0);
        if source.text().len() > Source::MAX_LEN {
            errors.error(&start, Source::too_long());
            return None;
        }
        let mut returns = source.text().match_indices('\r');
        if let Some((at, _)) = returns.find(|(at, _)| !source.text()[*at..].starts_with("\r\n")) {
            let remedy = "a line ends in CR alone; save the file with LF or CRLF line ends";
            errors.error(&Location::new(&source, at..at), remedy);
            return None;
        }
        let (root, slips) = DeTable::parse_recoverable(source.text());
        for slip in &slips {
            let at = Location::new(&source, slip.span().unwrap_or_default());
            errors.error(&at, explain(slip.message(), &at));
        }
        if !slips.is_empty() {
            return None;
        }
        let root = Spanned::new(0..0, DeValue::Table(root.into_inner()));
        Self::convert(&root, &source, errors)
    }

    fn convert(value: &Spanned<DeValue>, source: &Arc<Source>, errors: &Sink) -> Option<Self> {
        let at = Location::new(source, value.span());
        let convert = |value| Self::convert(value, source, errors);
        let data = match value.get_ref() {
            DeValue::String(text) => Data::Text(text.to_string()),
            DeValue::Integer(n) => Data::Integer(u64::from_str_radix(n.as_str(), n.radix()).ok()),
            DeValue::Boolean(truth) => Data::Boolean(*truth),
            DeValue::Float(_) => Data::Other("a fraction"),
            DeValue::Datetime(_) => Data::Other("a date"),
            DeValue::Array(items) if items.len() <= MAX_ITEMS => {
                Data::List(items.iter().map(convert).collect::<Option<_>>()?)
            }
            DeValue::Table(table) if table.len() <= MAX_ITEMS => {
                let mut items = Vec::new();
                for (key, value) in table {
                    let at = Location::new(source, key.span());
                    items.push((Name::new(key.get_ref(), at), convert(value)?));
                }
                items.sort_by_key(|(key, _)| key.at.span.start);
                Data::Table(items)
            }
            DeValue::Array(_) | DeValue::Table(_) => {
                errors.error(
                    &at,
                    format!("a list or table may hold at most {MAX_ITEMS} items"),
                );
                return None;
            }
        };
        Some(Self { at, data })
    }

    /// The value of `key`, if this is a table that has it.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Data::Table(items) = &self.data else {
            return None;
        };
        items
            .iter()
            .find(|(name, _)| **name == *key)
            .map(|(_, value)| value)
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.data {
            Data::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The kind of value, for a message.
    pub fn kind(&self) -> &'static str {
        match self.data {
            Data::Text(_) => "a string",
            Data::Integer(_) => "an integer",
            Data::Boolean(_) => "a boolean",
            Data::List(_) => "a list",
            Data::Table(_) => "a table",
            Data::Other(kind) => kind,
        }
    }
}

/// Text that was pasted from a page can hold spaces and quotes that only look like TOML's.
fn explain(slip: &str, at: &Location) -> String {
    let text = at.source.text();
    let mut blamed = text[at.span.start..text.ceil_char_boundary(at.span.end + 1)].chars();
    match blamed.find(|character| !character.is_ascii()) {
        Some(odd) => format!(
            "not valid TOML: {slip}; the text here has U+{:04X}, so retype it in plain ASCII",
            u32::from(odd)
        ),
        None => format!("not valid TOML: {slip}"),
    }
}
