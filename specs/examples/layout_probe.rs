//! Prints the C that compares a spec with a vendor's header. See `tests/lab/layouts/probe.h`.
//!
//! It calls a function for every entry, field, enum value and register, so one that the hand-written
//! half leaves out is a compile error.

use std::{env, error::Error, path::Path};

use tautline_specs::{Field, FieldKind, Source};

fn main() -> Result<(), Box<dyn Error>> {
    let file = env::args().nth(1).ok_or("usage: layout_probe SPEC.toml")?;
    let spec = tautline_specs::check_one(Source::read(Path::new(&file), &file)?)
        .map_err(|errors| errors.to_string())?;

    println!("int main(void) {{");
    for entry in &spec.entries {
        println!("  entry_{}({});", entry.name, entry.size);
        (entry.fields.iter()).for_each(|field| probe(&entry.name, field));
    }
    for each in &spec.enums {
        for (name, value) in &each.values {
            println!("  value_{}__{name}({value}u);", each.name);
        }
    }
    for block in &spec.blocks {
        for register in &block.registers {
            println!(
                "  register_{}__{}({}, {});",
                block.name, register.name, register.offset, register.size
            );
            if register.fields.iter().any(|field| &*field.name != "value") {
                let name = block.type_of(register);
                println!("#ifdef REGISTER_FIELDS\n  entry_{name}({});", register.size);
                (register.fields.iter()).for_each(|field| probe(&name, field));
                println!("#endif");
            }
        }
    }
    println!("  return verdict();\n}}");
    Ok(())
}

/// Gives, for each bit of the field's value, the bit of the entry that holds it.
fn probe(entry: &str, field: &Field) {
    let name = format!("{entry}__{}", field.name);
    if let FieldKind::Bytes = field.kind {
        return println!("  bytes_{name}({}, {});", field.offset, field.size);
    }
    let places = (0..field.width).flat_map(|bit| {
        let alone = Field {
            shift: field.shift + bit,
            width: 1,
            ..field.clone()
        };
        let bytes = field.offset..field.offset + field.size;
        bytes.filter_map(move |byte| {
            Some(byte as u32 * 8 + alone.mask_in_byte(byte).checked_ilog2()?)
        })
    });
    let places: Vec<_> = places.map(|place| place.to_string()).collect();
    println!(
        "  field_{name}((const unsigned[]){{{}}}, {});",
        places.join(", "),
        field.width
    );
}
