//! Procedural macros that turn Tautline specs into typed accessors and tables.
//!
//! Use them through `tautline-hw` and `tautline-transport`. They emit constants, layouts and calls
//! into those crates, whose path each takes as its first token so that a renamed dependency works.

#![forbid(unsafe_code)]

mod block;
mod caps;
mod driver;
mod entry;
mod field;
mod input;
mod names;
mod registry;
mod ring;
mod selection;
mod spec;

use proc_macro::TokenStream;
use quote::quote;
use syn::parse_macro_input;

/// Generates one provider's items. See `tautline_hw::provider!`.
#[proc_macro]
pub fn provider(input: TokenStream) -> TokenStream {
    let input = parse_macro_input!(input as input::Input);
    let items = input.load().map(|spec| spec::items(&input.hw, &spec));
    let items = items.unwrap_or_else(syn::Error::into_compile_error);
    let dependency = input.dependency();
    quote!(#dependency #items).into()
}

/// Ties a driver to its spec. See `tautline_transport::driver!`.
#[proc_macro]
pub fn driver(input: TokenStream) -> TokenStream {
    parse_macro_input!(input as driver::Driver).items().into()
}

/// Generates the enum `Builtin` from the built-in specs, in the crate that has their drivers.
#[proc_macro]
pub fn builtin_registry(input: TokenStream) -> TokenStream {
    let kit = parse_macro_input!(input as proc_macro2::TokenTree);
    let specs = tautline_specs::builtins().map_err(|errors| input::compile_errors(&errors));
    let items = specs.and_then(|specs| registry::items(&kit, &specs));
    items.unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Expands to a slice of every built-in spec, highest priority first.
#[proc_macro]
pub fn builtin_specs(input: TokenStream) -> TokenStream {
    let descriptor = input.into();
    match tautline_specs::builtins() {
        Ok(specs) => {
            let specs = specs.iter().map(|spec| spec::constant(&descriptor, spec));
            quote!(&[#(#specs),*]).into()
        }
        Err(errors) => {
            let errors = input::compile_errors(&errors).into_compile_error();
            quote!({ #errors &[] }).into()
        }
    }
}

/// Generates the constants of `Profile`.
#[proc_macro]
pub fn builtin_profiles(input: TokenStream) -> TokenStream {
    let descriptor = input.into();
    match tautline_specs::profiles() {
        Ok(profiles) => selection::profiles(&descriptor, &profiles),
        Err(errors) => input::compile_errors(&errors).into_compile_error(),
    }
    .into()
}

/// Generates the constants of `Caps`.
#[proc_macro]
pub fn capabilities(input: TokenStream) -> TokenStream {
    caps::items(&input.into()).into()
}

/// Generates the module `native` of marker traits.
#[proc_macro]
pub fn capability_markers(input: TokenStream) -> TokenStream {
    caps::markers(&input.into()).into()
}
