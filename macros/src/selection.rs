//! The constants that selection reads: a spec's `[select]` table, and the profiles.

use proc_macro2::TokenStream;
use quote::quote;
use tautline_specs::{Profile, Selection, Variable};

use crate::caps;
use crate::names::{const_name, number, option, type_name};

/// An expression of type `tautline_descriptor::Selection`.
pub fn constant(descriptor: &TokenStream, select: &Selection) -> TokenStream {
    let [fabrics, fabrics_if_named] = [&select.fabrics, &select.fabrics_if_named].map(|names| {
        let variants = names.iter().map(|name| type_name(name));
        quote!(&[#(#descriptor::Fabric::#variants),*])
    });
    let (feature, library) = (
        option(select.feature.as_ref()),
        option(select.library.as_ref()),
    );
    let (hardware, fallback, intrusive) = (&select.hardware, select.fallback, select.intrusive);
    let variables = select
        .variables
        .iter()
        .map(|Variable { name, value, why }| {
            let value = option(value.as_ref());
            quote!(#descriptor::Variable { name: #name, value: #value, why: #why })
        });
    quote! {
        #descriptor::Selection {
            fabrics: #fabrics,
            fabrics_if_named: #fabrics_if_named,
            hardware: &[#(#hardware),*],
            feature: #feature,
            library: #library,
            fallback: #fallback,
            intrusive: #intrusive,
            variables: &[#(#variables),*],
        }
    }
}

/// A constant of `Profile` for each, and `Profile::ALL`.
pub fn profiles(descriptor: &TokenStream, profiles: &[Profile]) -> TokenStream {
    let names: Vec<_> = profiles
        .iter()
        .map(|p| const_name(&p.name.replace('-', "_")))
        .collect();
    let constants = profiles.iter().zip(&names).map(|(profile, constant)| {
        let (name, summary) = (&*profile.name, &profile.summary);
        let [required, preferred] =
            [&profile.required, &profile.preferred].map(|c| caps::set(descriptor, c));
        let limits = profile.limits.iter().map(|(name, _)| &**name);
        let values = profile.limits.iter().map(|(_, value)| number(*value));
        quote! {
            #[doc = #summary]
            pub const #constant: Self = Self {
                name: #name,
                summary: #summary,
                required: #required,
                preferred: #preferred,
                limits: &[#((#limits, #values)),*],
            };
        }
    });
    quote! {
        impl #descriptor::Profile {
            #(#constants)*
            /// Every built-in profile.
            pub const ALL: &[Self] = &[#(Self::#names),*];
        }
    }
}
