//! A marker type for each ring, which tells `tautline-hw` its protocol.

use proc_macro2::{TokenStream, TokenTree};
use quote::quote;
use tautline_specs::{Ownership, Ring};

use crate::names::{const_name, doc, type_name};

pub fn items(hw: &TokenTree, ring: &Ring) -> TokenStream {
    let (name, entry) = (type_name(&ring.name), type_name(&ring.entry));
    let doc = doc(
        ring.doc.as_deref(),
        &format!("The layout of the ring `{}`.", ring.name),
    );
    let (field, stamping) = match &ring.ownership {
        Ownership::Phase { field, first } => (field, quote!(Lap { first: #first })),
        Ownership::Sequence { field, first, last } => {
            (field, quote!(Sequence { first: #first, last: #last }))
        }
    };
    let field = const_name(field);
    quote! {
        #doc
        #[allow(dead_code)]
        #[derive(Clone, Copy, Debug)]
        pub struct #name;

        impl #hw::RingLayout for #name {
            type Entry = #entry;
        }

        impl #hw::Stamped for #name {
            const STAMP: #hw::Field = #entry::#field;
            const STAMPING: #hw::Stamping = #hw::Stamping::#stamping;
        }
    }
}
