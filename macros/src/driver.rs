//! What ties a driver to its spec: the traits that it must have, and those that it is spared.

use proc_macro2::{TokenStream, TokenTree};
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::{Ident, Token};
use tautline_specs::Spec;

use crate::input::Input;
use crate::names::type_name;

/// The arguments of `driver!`.
pub struct Driver {
    /// The path of `tautline-transport`.
    kit: TokenTree,
    name: Ident,
    /// The arguments for `provider!`.
    rest: TokenStream,
}

impl Parse for Driver {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let (kit, name) = (input.parse()?, input.parse()?);
        input.parse::<Token![,]>()?;
        Ok(Self {
            kit,
            name,
            rest: input.parse()?,
        })
    }
}

fn claims(spec: &Spec, capability: &str) -> bool {
    spec.caps.iter().any(|cap| cap.name == capability)
}

/// Code that compiles only if `driver` has a trait for each native capability of its spec.
pub fn checks(kit: &TokenTree, driver: &TokenStream, spec: &Spec) -> TokenStream {
    let needs = [
        ("wait_fd", quote!(#kit::Wait)),
        ("rma", quote!(#kit::Memory + #kit::Bulk)),
        ("atomic", quote!(#kit::RemoteAtomics)),
    ];
    let bounds = needs
        .iter()
        .filter(|(cap, _)| claims(spec, cap))
        .map(|(_, bound)| bound);
    let hmem = claims(spec, "hmem").then(|| {
        let why = format!(
            "`{}` claims `hmem`, which the engine supplies where there is a GPU; take it out of `caps`",
            &*spec.name
        );
        quote!(::core::compile_error!(#why);)
    });
    quote! {
        #hmem
        const _: () = {
            const fn spec_claims<T: #(#bounds +)*>() {}
            spec_claims::<#driver>();
        };
    }
}

impl Driver {
    pub fn items(&self) -> TokenStream {
        let Self { kit, name, rest } = self;
        // `provider!` reports a faulty spec, so that no fault is shown twice.
        let spec = syn::parse2::<Input>(quote!(#kit #rest)).and_then(|input| input.load());
        let ties = spec.ok().map(|spec| self.ties(&spec));
        let doc = format!("What the spec of [`{name}`](super::{name}) generates.");
        quote! {
            #[doc = #doc]
            pub mod spec { #kit::__private::provider!(#rest); }
            #ties
        }
    }

    fn ties(&self, spec: &Spec) -> TokenStream {
        let Self { kit, name, .. } = self;
        let markers = spec.caps.iter().map(|cap| type_name(cap.name));
        let checks = checks(kit, &quote!(#name), spec);
        let wait = (!claims(spec, "wait_fd")).then(|| {
            quote! {
                impl #kit::Wait for #name {
                    fn wait_fds(&self) -> ::std::vec::Vec<::std::os::fd::BorrowedFd<'_>> {
                        ::std::vec::Vec::new()
                    }

                    fn arm(&mut self) -> #kit::Arm {
                        const { #kit::Arm::nap(&spec::SPEC) }
                    }
                }
            }
        });
        let rma = (!claims(spec, "rma") && !claims(spec, "atomic"))
            .then(|| quote!(#kit::no_rma!(#name);));
        quote! {
            impl #kit::Described for #name {
                const SPEC: &'static #kit::Spec = &spec::SPEC;
            }
            #(impl #kit::native::#markers for #name {})*
            #checks #wait #rma
        }
    }
}
