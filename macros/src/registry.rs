//! The built-in providers as one type: its table, its enum and its dispatch.

use proc_macro2::{TokenStream, TokenTree};
use quote::quote;
use syn::{Error, Ident, Path};
use tautline_specs::Spec;

use crate::driver::checks;

/// A driver, with the specs that it serves.
struct Variant<'a> {
    cfg: TokenStream,
    name: Ident,
    driver: TokenStream,
    /// The driver, under the reliability layer if its link needs that.
    link: TokenStream,
    specs: Vec<&'a Spec>,
}

fn variants<'a>(kit: &TokenTree, specs: &'a [Spec]) -> syn::Result<Vec<Variant<'a>>> {
    let mut variants: Vec<Variant> = Vec::new();
    for spec in specs {
        let (Some(feature), Some(driver)) = (&spec.select.feature, &spec.select.driver) else {
            let why = format!(
                "the built-in spec `{}` needs `feature` and `driver` in [select]",
                &*spec.name
            );
            return Err(Error::new(proc_macro2::Span::call_site(), why));
        };
        let path: Path = syn::parse_str(driver)?;
        let name = path
            .segments
            .last()
            .expect("a path has a segment")
            .ident
            .clone();
        if let Some(shared) = variants.iter_mut().find(|variant| variant.name == name) {
            shared.specs.push(spec);
            continue;
        }
        let driver = quote!(crate::#path);
        let link = match spec.link.reliable && spec.link.ordered {
            true => driver.clone(),
            false => quote!(#kit::Reliable<#driver>),
        };
        let cfg = quote!(#[cfg(feature = #feature)]);
        variants.push(Variant {
            cfg,
            name,
            driver,
            link,
            specs: vec![spec],
        });
    }
    Ok(variants)
}

/// The enum `Builtin`. `specs` are in selection order.
pub fn items(kit: &TokenTree, specs: &[Spec]) -> syn::Result<TokenStream> {
    let variants = variants(kit, specs)?;
    let each = |item: &dyn Fn(&Variant) -> TokenStream| -> Vec<TokenStream> {
        let gated =
            |variant: &Variant| TokenStream::from_iter([variant.cfg.clone(), item(variant)]);
        variants.iter().map(gated).collect()
    };
    let names = each(&|Variant { name, .. }| quote!(#name));
    let declared = each(&|Variant { name, link, .. }| quote!(#name(#link),));
    let visited = each(&|Variant { name, .. }| quote!(Self::#name(link) => visitor.visit(*link),));
    let opened = each(&|Variant { name, specs, .. }| {
        let served = specs.iter().map(|spec| &*spec.name);
        quote!(#(#served)|* => Ok(Self::#name(Box::new(#kit::Driver::open(setup)?))),)
    });
    let checked = each(&|Variant { driver, specs, .. }| {
        let checks = specs.iter().map(|spec| checks(kit, driver, spec));
        quote!(const _: () = { #(#checks)* };)
    });
    let compiled = variants.iter().flat_map(|Variant { cfg, specs, .. }| {
        specs
            .iter()
            .map(|spec| &*spec.name)
            .map(move |name| quote!(#cfg #name))
    });

    let local = variants
        .iter()
        .find(|variant| variant.specs[0].select.fabrics == ["memory"]);
    let Variant {
        cfg,
        name,
        link,
        specs,
        ..
    } = local.expect("a built-in spec serves memory");
    let feature = &specs[0].select.feature;
    Ok(quote! {
        #kit::link_enum! {
            /// A link of any built-in provider whose Cargo feature is on.
            pub enum Builtin { #(#declared)* }
        }
        #(#checked)*

        impl #kit::Driver for Builtin {
            fn open(setup: &#kit::Setup) -> Result<Self, #kit::OpenError> {
                match setup.spec.name {
                    #(#opened)*
                    other => Err(#kit::OpenError(format!("this build has no driver for {other}"))),
                }
            }

            #kit::forward!(Driver, {enum #(#names),*});
        }

        impl #kit::Registry for Builtin {
            const SPECS: &'static [#kit::Spec] = #kit::PROVIDERS;
            const COMPILED: &'static [&'static str] = &[#(#compiled),*];

            #cfg
            type Local = #link;
            #[cfg(not(feature = #feature))]
            type Local = Self;

            fn into_local(self) -> Result<Self::Local, Self> {
                match self {
                    #cfg
                    Self::#name(link) => Ok(*link),
                    #[allow(unreachable_patterns)]
                    other => Err(other),
                }
            }

            #[allow(unused_variables)]
            fn visit<V: #kit::Visitor>(self, visitor: V) -> V::Output {
                match self { #(#visited)* }
            }
        }
    })
}
