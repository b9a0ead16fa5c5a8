//! A plain-data type for each entry.

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::quote;
use tautline_specs::{Entry, Field};

use crate::field;
use crate::names::{const_name, doc, method_name, type_name};

pub fn items(hw: &TokenTree, entry: &Entry) -> TokenStream {
    let doc = doc(
        entry.doc.as_deref(),
        &format!("The entry `{}`: {} bytes.", entry.name, entry.size),
    );
    let layout = layout(hw, &type_name(&entry.name), entry.size, &entry.fields);
    quote!(#doc #layout)
}

/// A type of `size` bytes with accessors for `fields`. It lacks only its documentation.
pub fn layout(hw: &TokenTree, name: &Ident, size: usize, fields: &[Field]) -> TokenStream {
    let accessors = fields.iter().map(|each| field::accessors(hw, each));
    let constants: Vec<_> = fields.iter().map(|field| const_name(&field.name)).collect();
    let shown = fields.iter().map(|field| {
        let (name, get) = (&*field.name, method_name(&field.name));
        quote!(.field(#name, &Self::#get(self)))
    });
    let label = name.to_string();
    quote! {
        #[allow(dead_code)]
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[derive(__zerocopy::FromBytes, __zerocopy::IntoBytes, __zerocopy::Immutable, __zerocopy::KnownLayout)]
        #[zerocopy(crate = "self::__zerocopy")]
        #[repr(C)]
        pub struct #name {
            bytes: [u8; #size],
        }

        #[allow(dead_code)]
        impl #name {
            /// The length in bytes.
            pub const SIZE: usize = #size;

            /// All zeros.
            #[inline(always)]
            pub const fn new() -> Self {
                Self { bytes: [0; #size] }
            }

            #(#accessors)*
        }

        impl #hw::Entry for #name {
            const SIZE: usize = #size;
            const FIELDS: &'static [#hw::Field] = &[#(Self::#constants),*];
        }

        impl ::core::default::Default for #name {
            #[inline(always)]
            fn default() -> Self {
                Self::new()
            }
        }

        impl ::core::fmt::Debug for #name {
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                f.debug_struct(#label) #(#shown)* .finish()
            }
        }

        const _: () = #hw::__private::assert_layout::<#name>();
    }
}
