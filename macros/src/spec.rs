//! A whole provider: its `SPEC`, its limits and its layouts.

use proc_macro2::{TokenStream, TokenTree};
use quote::quote;
use tautline_specs::{Link, Spec, Status, word};

use crate::names::{const_name, doc, number, type_name};
use crate::{block, caps, entry, field, ring, selection};

/// An expression of type `tautline_descriptor::Spec`.
pub fn constant(descriptor: &TokenStream, spec: &Spec) -> TokenStream {
    let Spec {
        summary,
        priority,
        wire_id,
        tested_on,
        ..
    } = spec;
    let name = &*spec.name;
    let status = type_name(word(Status::WORDS, spec.status));
    let caps = caps::set(descriptor, &spec.caps);
    let Link {
        reliable,
        ordered,
        checked,
    } = spec.link;
    let select = selection::constant(descriptor, &spec.select);
    let limits = spec.limits.iter().map(|(name, value)| {
        let (name, value) = (&**name, number(*value));
        quote!((#name, #value))
    });
    quote! {
        #descriptor::Spec {
            name: #name,
            summary: #summary,
            status: #descriptor::Status::#status,
            priority: #priority,
            wire_id: #wire_id,
            tested_on: #tested_on,
            caps: #caps,
            link: #descriptor::Link { reliable: #reliable, ordered: #ordered, checked: #checked },
            select: #select,
            limits: &[#(#limits),*],
        }
    }
}

pub fn items(hw: &TokenTree, spec: &Spec) -> TokenStream {
    let descriptor = &quote!(#hw::__private::descriptor);
    let constant = constant(descriptor, spec);
    let provider_doc = doc(
        Some(&spec.summary),
        &format!("The provider `{}`, as a type.", spec.name),
    );
    let markers = spec.caps.iter().map(|cap| type_name(cap.name));
    let limits = spec.limits.iter().map(|(name, value)| {
        let doc = doc(None, &format!("The limit `{name}`."));
        let (name, value) = (const_name(name), number(*value));
        quote!(#doc pub const #name: usize = #value;)
    });
    let enums = spec
        .enums
        .iter()
        .map(|values| field::enum_type(spec, values));
    let entries = spec.entries.iter().map(|layout| entry::items(hw, layout));
    let blocks = spec.blocks.iter().map(|layout| block::items(hw, layout));
    let rings = spec.rings.iter().map(|layout| ring::items(hw, layout));
    quote! {
        /// What the spec says of this provider.
        #[allow(dead_code)]
        pub const SPEC: #descriptor::Spec = #constant;

        #provider_doc
        #[allow(dead_code)]
        #[derive(Clone, Copy, Debug)]
        pub struct Provider;

        impl #descriptor::Described for Provider {
            const SPEC: &'static #descriptor::Spec = &SPEC;
        }
        #(impl #descriptor::native::#markers for Provider {})*

        /// The spec's limits.
        #[allow(dead_code)]
        pub mod limits {
            #(#limits)*
        }

        // zerocopy's derives take their crate's path as a string, which cannot hold `$crate`.
        #[allow(unused_imports)]
        use #hw::__private::zerocopy as __zerocopy;

        #(#enums)*
        #(#entries)*
        #(#blocks)*
        #(#rings)*
    }
}
