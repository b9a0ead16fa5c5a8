//! A ring's `doorbell`: the register that tells the device how far the driver has come.

use crate::reader::{Section, Table, Value};
use crate::{Access, Barrier, Block, Field, Name, Register};

/// The register that tells a device how far the driver has come in a ring.
#[derive(Clone, Debug)]
pub struct Doorbell {
    /// The register's block.
    pub block: Name,
    /// The register.
    pub register: Name,
    /// The field that takes the value.
    pub field: Name,
    /// If present, the value is the next slot's offset in units of this many bytes. Otherwise it is
    /// the count of slots used so far, cut to the field's width.
    pub offset_unit: Option<usize>,
}

impl Doorbell {
    /// Each item of `needed` lists barriers of which the register must have one before it.
    pub(crate) fn read(
        table: &mut Table,
        blocks: &Section<Block>,
        needed: &[&[Barrier]],
    ) -> Option<Self> {
        let block = table
            .required("block")
            .and_then(|v| blocks.find("block", v));
        let register = table
            .required("register")
            .and_then(|v| find_register(block?, v, needed));
        let field = match (
            table.optional("field"),
            register.map(|register| &*register.fields),
        ) {
            (Some(reference), Some(fields)) => Field::find(fields, reference),
            (None, Some([only])) => Some(only),
            (None, Some(_)) => table
                .value
                .refuse("missing key `field`: say which of the register's fields takes the value"),
            (_, None) => None,
        };
        let offset_unit =
            table
                .optional("offset_unit")
                .and_then(|v| match v.integer::<usize>(1..=4096)? {
                    unit if unit.is_power_of_two() => Some(unit),
                    _ => v.refuse("`offset_unit` must be a power of two"),
                });
        Some(Self {
            block: block?.name.clone(),
            register: register?.name.clone(),
            field: field?.name.clone(),
            offset_unit,
        })
    }
}

fn find_register<'a>(
    block: &'a Block,
    reference: Value,
    needed: &[&[Barrier]],
) -> Option<&'a Register> {
    let options: Vec<_> = block
        .registers
        .iter()
        .map(|register| (&*register.name, register))
        .collect();
    let register = reference.choice("register", &options)?;
    let name = &register.name;
    if !matches!(register.access, Access::WriteOnly | Access::ReadWrite) {
        return reference.refuse(format!("a doorbell must be writable, and `{name}` is not"));
    }
    for any_of in needed
        .iter()
        .filter(|any_of| !any_of.iter().any(|one| register.before.contains(one)))
    {
        let barrier = crate::word(Barrier::WORDS, any_of[0]);
        let message = format!(
            "this doorbell could overtake the ring's slots; add \"{barrier}\" to `before` in register `{name}`"
        );
        reference.errors.clash(reference.at(), &name.at, message);
    }
    Some(register)
}
