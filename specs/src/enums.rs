//! `[enums.NAME]`: named values for fields.

use crate::Name;
use crate::reader::Value;

/// Names for some of a field's values. A device may still send others.
#[derive(Clone, Debug)]
pub struct Enum {
    /// Its name.
    pub name: Name,
    /// Each name with its value, in file order.
    pub values: Vec<(Name, u64)>,
}

impl Enum {
    pub(crate) fn read(name: &Name, table: Value) -> Option<Self> {
        let mut values: Vec<(Name, u64)> = Vec::new();
        for (name, value) in table.named() {
            let Some(number) = value.integer(0..=u64::MAX) else {
                continue;
            };
            if let Some((other, _)) = values.iter().find(|(_, other)| *other == number) {
                let message = format!("`{name}` and `{other}` both have the value {number}");
                table.errors.clash(&name.at, &other.at, message);
            }
            values.push((name.clone(), number));
        }
        Some(Self {
            name: name.clone(),
            values,
        })
    }

    /// The bits that its largest value needs.
    pub fn width(&self) -> u32 {
        let largest = self.values.iter().map(|(_, value)| *value).max();
        u64::BITS - largest.unwrap_or(0).leading_zeros()
    }
}
