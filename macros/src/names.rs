//! From a spec's names and text to Rust's.

use heck::ToUpperCamelCase;
use proc_macro2::{Ident, Literal, Span, TokenStream};
use quote::{ToTokens, format_ident, quote};

pub fn type_name(name: &str) -> Ident {
    format_ident!("{}", name.to_upper_camel_case())
}

pub fn const_name(name: &str) -> Ident {
    format_ident!("{}", name.to_uppercase())
}

/// Raw, because hardware likes names such as `type`.
pub fn method_name(name: &str) -> Ident {
    Ident::new_raw(name, Span::call_site())
}

/// A literal that takes its type from where it stands.
pub fn number(value: u64) -> Literal {
    Literal::u64_unsuffixed(value)
}

pub fn option(value: Option<impl ToTokens>) -> TokenStream {
    match value {
        Some(value) => quote!(::core::option::Option::Some(#value)),
        None => quote!(::core::option::Option::None),
    }
}

/// The smallest unsigned type with `width` bits.
pub fn unsigned(width: u32) -> Ident {
    format_ident!("u{}", width.next_power_of_two().max(8))
}

/// Documentation: the spec's own text if it has any, kept from being read as Markdown, and then `generated`.
pub fn doc(text: Option<&str>, generated: &str) -> TokenStream {
    let mut doc = String::new();
    if let Some(text) = text {
        for character in text.chars() {
            if character.is_ascii_punctuation() {
                doc.push('\\');
            }
            doc.push(character);
        }
        doc.push_str("\n\n");
    }
    doc.push_str(generated);
    quote!(#[doc = #doc])
}
