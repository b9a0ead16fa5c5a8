//! `tautline spec show`.

use std::path::Path;

use anyhow::Result;
use tautline_specs::{Access, Block, Direction, Ownership, Ring, Selection, Spec, Status, word};

use super::{check, description, layout};
use crate::exit::Usage;
use crate::output::Output;

pub fn run(name: &Path, out: Output) -> Result<()> {
    let typed = name.to_string_lossy().trim().to_lowercase();
    let source = if typed.ends_with(".toml") || typed.contains('/') {
        check::read(name)?
    } else {
        tautline_specs::builtin_source(&typed).map_err(Usage)?
    };
    let spec = tautline_specs::check_one(source).map_err(|errors| check::report(&errors, 0))?;
    if out.json {
        return out.line(description::spec(&spec));
    }
    paragraphs(&spec)
        .iter()
        .enumerate()
        .try_for_each(|(index, lines)| {
            out.line(format_args!(
                "{}{}",
                if index == 0 { "" } else { "\n" },
                lines.join("\n")
            ))
        })
}

fn paragraphs(spec: &Spec) -> Vec<Vec<String>> {
    let mut paragraphs = vec![summary(spec)];
    if spec.entries.is_empty() && spec.blocks.is_empty() {
        paragraphs.push(vec!["It has no layouts.".to_owned()]);
    } else {
        paragraphs.push(vec![layout::KEY.to_owned()]);
    }
    for entry in &spec.entries {
        let title = title(
            format!("entry {}: {} bytes", entry.name, entry.size),
            &entry.doc,
        );
        paragraphs.push([title, layout::lines(entry.size, &entry.fields)].concat());
    }
    paragraphs.extend(spec.blocks.iter().flat_map(block));
    paragraphs.extend(spec.rings.iter().map(ring));
    for each in &spec.enums {
        let values = each
            .values
            .iter()
            .map(|(name, value)| format!("  {value:#04x}  {name}"));
        paragraphs.push(
            [format!("enum {}", each.name)]
                .into_iter()
                .chain(values)
                .collect(),
        );
    }
    paragraphs
}

fn title(heading: String, doc: &Option<String>) -> Vec<String> {
    [heading]
        .into_iter()
        .chain(doc.iter().map(|doc| format!("  {doc}")))
        .collect()
}

fn fact(label: &str, text: impl std::fmt::Display) -> String {
    format!("  {label:<10} {text}")
}

fn summary(spec: &Spec) -> Vec<String> {
    let caps: Vec<_> = spec.caps.iter().map(|cap| cap.name).collect();
    let link = [
        (spec.link.reliable, "reliable"),
        (spec.link.ordered, "ordered"),
        (spec.link.checked, "checked"),
    ];
    let link = link.map(|(promised, name)| format!("{}{name}", if promised { "" } else { "un" }));
    let mut lines = vec![
        format!("{}: {}", spec.name, spec.summary),
        fact("status", word(Status::WORDS, spec.status)),
        fact("priority", spec.priority),
        fact("wire id", spec.wire_id),
        fact("tested on", &spec.tested_on),
        fact("native", caps.join(", ")),
        fact("link", link.join(", ")),
    ];
    lines.extend(spec.inherits.iter().map(|parent| fact("inherits", parent)));
    lines.extend(selection(&spec.select));
    lines.extend(
        spec.limits
            .iter()
            .map(|(name, value)| fact("limit", format!("{name} = {value}"))),
    );
    lines
}

fn selection(select: &Selection) -> Vec<String> {
    let roles = [
        (select.fallback, "fallback"),
        (select.intrusive, "intrusive"),
    ];
    let roles = Vec::from_iter(roles.iter().filter(|role| role.0).map(|role| role.1));
    let facts = [
        ("fabrics", select.fabrics.join(", ")),
        ("if named", select.fabrics_if_named.join(", ")),
        ("hardware", select.hardware.join(", ")),
        ("feature", select.feature.clone().unwrap_or_default()),
        ("driver", select.driver.clone().unwrap_or_default()),
        ("library", select.library.clone().unwrap_or_default()),
        ("opening", roles.join(", ")),
    ];
    let variables = select.variables.iter().map(|each| match &each.value {
        Some(value) => ("needs", format!("{}={value}", each.name)),
        None => ("needs", each.name.clone()),
    });
    let stated = facts.into_iter().filter(|(_, text)| !text.is_empty());
    (stated.chain(variables))
        .map(|(label, text)| fact(label, text))
        .collect()
}

fn block(block: &Block) -> Vec<Vec<String>> {
    let mut paragraphs = vec![title(format!("block {}", block.name), &block.doc)];
    for register in &block.registers {
        let (size, offset, access) = (
            register.size,
            register.offset,
            word(Access::WORDS, register.access),
        );
        let heading = format!(
            "register {}.{}: {size} bytes at {offset:#x}, {access}",
            block.name, register.name
        );
        let mut lines = title(heading, &register.doc);
        for (when, list) in [("before", &register.before), ("after", &register.after)] {
            lines.extend(
                (!list.is_empty()).then(|| fact(when, description::barriers(list).join(", "))),
            );
        }
        paragraphs.push([lines, layout::lines(size, &register.fields)].concat());
    }
    paragraphs
}

fn ring(ring: &Ring) -> Vec<String> {
    let direction = ring
        .direction
        .map_or("either end", |direction| word(Direction::WORDS, direction));
    let mut lines = title(
        format!("ring {} of {}: {direction}", ring.name, ring.entry),
        &ring.doc,
    );
    lines.push(fact("ready", readiness(&ring.ownership)));
    let shape = [
        ring.variable_slot
            .map(|slot| format!("an entry takes one or more slots of {slot} bytes, and may wrap")),
        ring.entry_at_end
            .then(|| "the entry lies at the end of its slot".to_owned()),
        ring.write_only
            .then(|| "written whole and in ascending order, never read".to_owned()),
        (ring.reserved > 0).then(|| format!("{} reserved at the start", ring.reserved)),
        (ring.spare > 0).then(|| format!("{} always left empty", ring.spare)),
    ];
    lines.extend(shape.into_iter().flatten().map(|text| fact("slots", text)));
    if let Some(bell) = &ring.doorbell {
        let value = match bell.offset_unit {
            Some(unit) => format!("the next slot's offset in units of {unit} bytes"),
            None => "the count of slots".to_owned(),
        };
        lines.push(fact(
            "doorbell",
            format!(
                "{}.{}.{} takes {value}",
                bell.block, bell.register, bell.field
            ),
        ));
    }
    lines
}

fn readiness(ownership: &Ownership) -> String {
    let flips = |field, first: bool| {
        format!(
            "when {field} is {} on the first lap, flipping on each",
            u8::from(first)
        )
    };
    match ownership {
        Ownership::OwnerBit {
            field,
            invalid: None,
        } => flips(field, false),
        Ownership::OwnerBit {
            field,
            invalid: Some((other, value)),
        } => {
            format!("{}, and {other} is not {value}", flips(field, false))
        }
        Ownership::Phase { field, first } => flips(field, *first),
        Ownership::Sequence { field, first, last } => {
            format!("when {field} is the next of {first} to {last}")
        }
        Ownership::Nonzero { field } => {
            format!("when {field} is not zero; the consumer zeroes what it has read")
        }
        Ownership::Index => "when the producer's shared index has passed it".to_owned(),
        Ownership::Driver => "when the driver says so".to_owned(),
    }
}
