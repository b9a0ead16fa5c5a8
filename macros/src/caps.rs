//! Capability constants and marker traits.

use proc_macro2::TokenStream;
use quote::quote;
use tautline_specs::{CAPABILITIES, Capability};

use crate::names::{const_name, type_name};

/// A constant expression for the set of `caps`.
pub fn set<'a>(
    descriptor: &TokenStream,
    caps: impl IntoIterator<Item = &'a Capability>,
) -> TokenStream {
    let names = caps.into_iter().map(|cap| const_name(cap.name));
    quote!(#descriptor::Caps::NONE #(.union(#descriptor::Caps::#names))*)
}

pub fn items(descriptor: &TokenStream) -> TokenStream {
    let constants = CAPABILITIES.iter().enumerate().map(|(bit, cap)| {
        let (name, doc) = (const_name(cap.name), cap.doc);
        quote!(#[doc = #doc] pub const #name: Self = Self(1 << #bit);)
    });
    let names = CAPABILITIES.iter().map(|cap| {
        let (name, constant) = (cap.name, const_name(cap.name));
        quote!((#name, Self::#constant))
    });
    let emulated = set(descriptor, CAPABILITIES.iter().filter(|cap| cap.emulated));
    quote! {
    impl #descriptor::Caps {
        #(#constants)*
        /// What the engine supplies on any link.
        pub const EMULATED: Self = #emulated;
        /// Each capability with its name.
        pub const NAMED: &[(&str, Self)] = &[#(#names),*];
    }

    }
}

pub fn markers(descriptor: &TokenStream) -> TokenStream {
    let markers = CAPABILITIES.iter().map(|cap| marker(descriptor, cap));
    quote! {
        /// A marker trait for each capability, implemented by the providers that have it natively.
        pub mod native {
            #(#markers)*
        }
    }
}

fn marker(descriptor: &TokenStream, cap: &Capability) -> TokenStream {
    let Capability {
        name,
        doc,
        emulated,
    } = *cap;
    let marker = type_name(name);
    let message = format!("provider `{{Self}}` has no native `{name}` capability");
    let label = format!("its spec does not list `{name}` in `caps`");
    let note = if emulated {
        format!(
            "the engine emulates `{name}` on every provider, so drop this bound unless it must be native"
        )
    } else {
        format!("`tautline providers` shows which providers have `{name}`")
    };
    quote! {
        #[doc = #doc]
        #[diagnostic::on_unimplemented(message = #message, label = #label, note = #note)]
        pub trait #marker: #descriptor::Described {}
    }
}
