//! Typed access to a spec's tree.
//!
//! A method that returns `None` has reported why. Readers therefore ask for every key first and
//! apply `?` last, and one run finds all the errors.

use std::ops::RangeInclusive;

use crate::diagnostic::{Sink, quoted};
use crate::tree::{Data, Node};
use crate::{Location, Name};

/// How a spec spells `value`, given its type's `WORDS`.
///
/// # Panics
///
/// If `words` lacks the value.
pub fn word<T: PartialEq>(words: &[(&'static str, T)], value: T) -> &'static str {
    let found = words.iter().find(|(_, known)| *known == value);
    found.expect("`WORDS` lists every value").0
}

/// A value not yet given a type.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    key: &'a str,
    node: &'a Node,
    pub errors: &'a Sink,
}

impl<'a> Value<'a> {
    pub fn new(key: &'a str, node: &'a Node, errors: &'a Sink) -> Self {
        Self { key, node, errors }
    }

    pub fn at(self) -> &'a Location {
        &self.node.at
    }

    pub fn error(self, message: impl Into<String>) {
        self.errors.error(self.at(), message);
    }

    /// Reports an error and gives up on this value.
    pub fn refuse<T>(self, message: impl Into<String>) -> Option<T> {
        self.error(message);
        None
    }

    fn expected<T>(self, kind: &str) -> Option<T> {
        self.refuse(format!(
            "expected {kind} for {}, found {}",
            quoted(self.key),
            self.node.kind()
        ))
    }

    pub fn string(self) -> Option<&'a str> {
        self.node.as_text().or_else(|| self.expected("a string"))
    }

    /// Text for people, as one line.
    pub fn prose(self) -> Option<String> {
        let text = self
            .string()?
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        if text.is_empty() {
            return self.refuse(format!("`{}` is empty", self.key));
        }
        if text.contains(char::is_control) {
            return self.refuse(format!("`{}` contains a control character", self.key));
        }
        Some(text)
    }

    /// A name of lower-case words joined by `separator`.
    pub fn name(self, separator: char) -> Option<Name> {
        let name = Name::new(self.string()?, self.at().clone());
        name.check(separator, self.errors).then_some(name)
    }

    pub fn integer<T: TryFrom<u64>>(self, range: RangeInclusive<u64>) -> Option<T> {
        let Data::Integer(number) = self.node.data else {
            return self.expected("an integer");
        };
        let number = number.filter(|number| range.contains(number));
        number
            .and_then(|number| number.try_into().ok())
            .or_else(|| {
                self.refuse(format!(
                    "`{}` must be from {} to {}",
                    self.key,
                    range.start(),
                    range.end()
                ))
            })
    }

    pub fn boolean(self) -> Option<bool> {
        match self.node.data {
            Data::Boolean(truth) => Some(truth),
            _ => self.expected("true or false"),
        }
    }

    /// One of a fixed set of words.
    pub fn choice<T: Copy>(self, kind: &str, options: &[(&str, T)]) -> Option<T> {
        let word = self.string()?;
        let found = options.iter().find(|(option, _)| *option == word);
        if found.is_none() {
            let known = options.iter().map(|(option, _)| *option);
            self.errors.unknown(self.at(), kind, word, known);
        }
        found.map(|(_, value)| *value)
    }

    pub fn list(self) -> Option<impl Iterator<Item = Value<'a>>> {
        match &self.node.data {
            Data::List(items) => Some(items.iter().map(move |node| Self { node, ..self })),
            _ => self.expected("a list"),
        }
    }

    /// Reads every item of a list, even after one has failed.
    pub fn each<T>(self, read: impl FnMut(Value<'a>) -> Option<T>) -> Option<Vec<T>> {
        let items: Vec<_> = self.list()?.map(read).collect();
        items.into_iter().collect()
    }

    fn items(self) -> Option<&'a [(Name, Node)]> {
        match &self.node.data {
            Data::Table(items) => Some(items),
            _ => self.expected("a table"),
        }
    }

    /// Reads a table with fixed keys, and reports each key that `read` did not ask for.
    pub fn table<T>(self, read: impl FnOnce(&mut Table<'a>) -> Option<T>) -> Option<T> {
        let items = self.items()?;
        let mut table = Table {
            value: self,
            asked: Vec::new(),
        };
        let result = read(&mut table);
        for (key, _) in items
            .iter()
            .filter(|(key, _)| !table.asked.contains(&&**key))
        {
            self.errors
                .unknown(&key.at, "key", key, table.asked.iter().copied());
        }
        result
    }

    /// The items of a table whose keys are names that the spec chooses.
    pub fn named(self) -> impl Iterator<Item = (&'a Name, Value<'a>)> {
        let items = self.items().unwrap_or_default().iter();
        items.map(move |(name, node)| {
            name.check('_', self.errors);
            (name, Self::new(name, node, self.errors))
        })
    }
}

/// A table with fixed keys.
pub(crate) struct Table<'a> {
    pub value: Value<'a>,
    asked: Vec<&'static str>,
}

impl<'a> Table<'a> {
    pub fn optional(&mut self, key: &'static str) -> Option<Value<'a>> {
        if !self.asked.contains(&key) {
            self.asked.push(key);
        }
        let node = self.value.node.get(key)?;
        Some(Value::new(key, node, self.value.errors))
    }

    pub fn required(&mut self, key: &'static str) -> Option<Value<'a>> {
        self.optional(key)
            .or_else(|| self.value.refuse(format!("missing key `{key}`")))
    }

    /// The optional `doc` key.
    pub fn doc(&mut self) -> Option<String> {
        self.optional("doc").and_then(Value::prose)
    }

    /// Reads each item of the optional table `key`, such as every `[entries.NAME]`.
    pub fn section<T>(
        &mut self,
        key: &'static str,
        mut read: impl FnMut(&Name, Value<'a>) -> Option<T>,
    ) -> Section<T> {
        let items = self.optional(key).into_iter().flat_map(Value::named);
        Section(
            items
                .map(|(name, value)| (name.clone(), read(name, value)))
                .collect(),
        )
    }
}

/// Named items. Faulty ones keep their names, so that referring to one is not a second error.
pub(crate) struct Section<T>(Vec<(Name, Option<T>)>);

impl<T> Section<T> {
    /// The item that `reference` names.
    pub fn find(&self, kind: &str, reference: Value) -> Option<&T> {
        let options: Vec<_> = self
            .0
            .iter()
            .map(|(name, item)| (&**name, item.as_ref()))
            .collect();
        reference.choice(kind, &options)?
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().map(|(name, _)| name)
    }

    pub fn valid(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(|(_, item)| item.as_ref())
    }

    pub fn into_valid(self) -> Vec<T> {
        self.0.into_iter().filter_map(|(_, item)| item).collect()
    }
}
