//! A spec as JSON, with inheritance applied and each field's position spelt out.

use serde_json::{Map, Value, json};
use tautline_specs::{
    Access, Barrier, Direction, Endian, Field, FieldKind, Name, Ownership, Register, Ring,
    Selection, Spec, Status, word,
};

pub fn spec(spec: &Spec) -> Value {
    let enums = spec
        .enums
        .iter()
        .map(|each| json!({"name": &*each.name, "values": numbers(&each.values)}));
    let entries = spec.entries.iter().map(|entry| {
        json!({"name": &*entry.name, "doc": entry.doc, "size": entry.size, "fields": fields(&entry.fields)})
    });
    let blocks = spec.blocks.iter().map(|block| {
        json!({"name": &*block.name, "doc": block.doc, "registers": Value::from_iter(block.registers.iter().map(register))})
    });
    json!({
        "name": &*spec.name,
        "inherits": spec.inherits.as_deref(),
        "summary": spec.summary,
        "status": word(Status::WORDS, spec.status),
        "priority": spec.priority,
        "wire_id": spec.wire_id,
        "tested_on": spec.tested_on,
        "caps": Value::from_iter(spec.caps.iter().map(|cap| cap.name)),
        "link": {"reliable": spec.link.reliable, "ordered": spec.link.ordered, "checked": spec.link.checked},
        "select": selection(&spec.select),
        "limits": numbers(&spec.limits),
        "enums": Value::from_iter(enums),
        "entries": Value::from_iter(entries),
        "blocks": Value::from_iter(blocks),
        "rings": Value::from_iter(spec.rings.iter().map(ring)),
    })
}

fn selection(select: &Selection) -> Value {
    let variables = (select.variables.iter())
        .map(|each| json!({"name": each.name, "value": each.value, "why": each.why}));
    json!({
        "fabrics": select.fabrics,
        "fabrics_if_named": select.fabrics_if_named,
        "hardware": select.hardware,
        "feature": select.feature,
        "driver": select.driver,
        "library": select.library,
        "fallback": select.fallback,
        "intrusive": select.intrusive,
        "variables": Value::from_iter(variables),
    })
}

fn numbers(items: &[(Name, u64)]) -> Map<String, Value> {
    items
        .iter()
        .map(|(name, value)| (name.to_string(), (*value).into()))
        .collect()
}

fn fields(fields: &[Field]) -> Value {
    let describe = |field: &Field| {
        let (kind, values) = match &field.kind {
            FieldKind::Integer => ("integer", None),
            FieldKind::Flag => ("flag", None),
            FieldKind::Enum(name) => ("enum", Some(&**name)),
            FieldKind::Bytes => ("bytes", None),
        };
        json!({
            "name": &*field.name,
            "doc": field.doc,
            "kind": kind,
            "enum": values,
            "offset": field.offset,
            "size": field.size,
            "shift": field.shift,
            "width": field.width,
            "endian": word(Endian::WORDS, field.endian),
            "view": field.view.as_deref(),
        })
    };
    fields.iter().map(describe).collect()
}

pub fn barriers(list: &[Barrier]) -> Vec<&'static str> {
    list.iter()
        .map(|barrier| word(Barrier::WORDS, *barrier))
        .collect()
}

fn register(register: &Register) -> Value {
    json!({
        "name": &*register.name,
        "doc": register.doc,
        "offset": register.offset,
        "size": register.size,
        "access": word(Access::WORDS, register.access),
        "before": barriers(&register.before),
        "after": barriers(&register.after),
        "fields": fields(&register.fields),
    })
}

fn ring(ring: &Ring) -> Value {
    let ownership = match &ring.ownership {
        Ownership::OwnerBit { field, invalid } => {
            let invalid = invalid
                .as_ref()
                .map(|(field, value)| json!({"field": &**field, "value": value}));
            json!({"by": "owner_bit", "field": &**field, "invalid": invalid})
        }
        Ownership::Phase { field, first } => {
            json!({"by": "phase", "field": &**field, "first": u8::from(*first)})
        }
        Ownership::Sequence { field, first, last } => {
            json!({"by": "sequence", "field": &**field, "first": first, "last": last})
        }
        Ownership::Nonzero { field } => json!({"by": "nonzero", "field": &**field}),
        Ownership::Index => json!({"by": "index"}),
        Ownership::Driver => json!({"by": "driver"}),
    };
    let doorbell = ring.doorbell.as_ref().map(|bell| {
        json!({"block": &*bell.block, "register": &*bell.register, "field": &*bell.field, "offset_unit": bell.offset_unit})
    });
    json!({
        "name": &*ring.name,
        "doc": ring.doc,
        "entry": &*ring.entry,
        "direction": ring.direction.map(|direction| word(Direction::WORDS, direction)),
        "ownership": ownership,
        "variable": ring.variable_slot.map(|slot| json!({"slot": slot})),
        "entry_at_end": ring.entry_at_end,
        "write_only": ring.write_only,
        "reserved": ring.reserved,
        "spare": ring.spare,
        "doorbell": doorbell,
    })
}
