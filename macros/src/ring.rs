//! A marker type for each ring, which tells `tautline-hw` its protocol.

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::{format_ident, quote};
use tautline_specs::{Direction, Doorbell, Ownership, Ring};

use crate::names::{const_name, doc, option, type_name};

pub fn items(hw: &TokenTree, ring: &Ring) -> TokenStream {
    let Ring {
        entry_at_end,
        write_only,
        reserved,
        spare,
        ..
    } = *ring;
    let (name, entry) = (type_name(&ring.name), type_name(&ring.entry));
    let doc = doc(
        ring.doc.as_deref(),
        &format!("The layout of the ring `{}`.", ring.name),
    );
    let ownership = ownership(hw, &entry, &ring.ownership);
    let variable_slot = option(ring.variable_slot);
    let markers = markers(ring);
    let doorbell = ring.doorbell.as_ref().map(|bell| doorbell(hw, &name, bell));
    quote! {
        #doc
        #[allow(dead_code)]
        #[derive(Clone, Copy, Debug)]
        pub struct #name;

        impl #hw::RingLayout for #name {
            type Entry = #entry;
            const OWNERSHIP: #hw::ring::Ownership = #hw::ring::Ownership::#ownership;
            const SHAPE: #hw::ring::Shape = #hw::ring::Shape {
                variable_slot: #variable_slot,
                entry_at_end: #entry_at_end,
                write_only: #write_only,
                reserved: #reserved,
                spare: #spare,
            };
        }
        #(impl #hw::ring::#markers for #name {})*
        #doorbell
    }
}

/// The traits that say which of `tautline-hw`'s ring types and methods apply.
fn markers(ring: &Ring) -> impl Iterator<Item = Ident> {
    let indexed = matches!(ring.ownership, Ownership::Index);
    let markers = [
        ("ToDevice", ring.direction != Some(Direction::FromDevice)),
        ("FromDevice", ring.direction != Some(Direction::ToDevice)),
        ("Stamped", ring.ownership.is_stamped()),
        ("Indexed", indexed),
        ("Unindexed", !indexed),
        ("Variable", ring.variable_slot.is_some()),
    ];
    markers
        .into_iter()
        .filter(|(_, applies)| *applies)
        .map(|(name, _)| format_ident!("{name}"))
}

fn ownership(hw: &TokenTree, entry: &Ident, ownership: &Ownership) -> TokenStream {
    let constant = |field: &str| {
        let field = const_name(field);
        quote!(#entry::#field)
    };
    let stamp = |field: &str, values, invalid: Option<TokenStream>| {
        let (field, invalid) = (constant(field), option(invalid));
        quote!(Stamp(#hw::ring::Stamp { field: #field, values: #hw::ring::Stamping::#values, invalid: #invalid }))
    };
    match ownership {
        Ownership::OwnerBit { field, invalid } => {
            let invalid = invalid.as_ref().map(|(field, value)| {
                let field = constant(field);
                quote!((#field, #value))
            });
            stamp(field, quote!(Lap { first: false }), invalid)
        }
        Ownership::Phase { field, first } => stamp(field, quote!(Lap { first: #first }), None),
        Ownership::Sequence { field, first, last } => {
            stamp(field, quote!(Sequence { first: #first, last: #last }), None)
        }
        Ownership::Nonzero { field } => {
            let field = constant(field);
            quote!(Nonzero(#field))
        }
        Ownership::Index => quote!(Index),
        Ownership::Driver => quote!(Driver),
    }
}

fn doorbell(hw: &TokenTree, ring: &Ident, doorbell: &Doorbell) -> TokenStream {
    let register = type_name(&format!("{}_{}", doorbell.block, doorbell.register));
    let (field, unit) = (const_name(&doorbell.field), option(doorbell.offset_unit));
    quote! {
        impl #hw::ring::Doorbell for #ring {
            type Register = #register;
            const FIELD: #hw::Field = #register::#field;
            const OFFSET_UNIT: ::core::option::Option<usize> = #unit;
        }
    }
}
