//! Accessors for fields, and the enums that they hold.

use proc_macro2::{TokenStream, TokenTree};
use quote::{format_ident, quote};
use tautline_specs::{Endian, Enum, Field, FieldKind, Spec, word};

use crate::names::{const_name, doc, method_name, number, type_name, unsigned};

/// A newtype with constants, not a Rust enum, since a device may send any value.
pub fn enum_type(spec: &Spec, values: &Enum) -> TokenStream {
    let users = spec
        .fields()
        .filter(|field| matches!(&field.kind, FieldKind::Enum(name) if **name == *values.name));
    let integer = unsigned(
        users
            .map(|field| field.width)
            .fold(values.width(), u32::max),
    );
    let name = type_name(&values.name);
    let type_doc = doc(
        None,
        &format!(
            "The enum `{}`. It can also hold values that have no name.",
            values.name
        ),
    );
    let constants = values.values.iter().map(|(name, value)| {
        let doc = doc(None, &format!("The value {value:#x}."));
        let (name, value) = (const_name(name), number(*value));
        quote!(#doc pub const #name: Self = Self(#value);)
    });
    let arms = values.values.iter().map(|(name, value)| {
        let (name, value) = (name.to_uppercase(), number(*value));
        quote!(#value => f.write_str(#name),)
    });
    quote! {
        #type_doc
        #[allow(dead_code)]
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct #name(pub #integer);

        #[allow(dead_code)]
        impl #name {
            #(#constants)*
        }

        impl ::core::fmt::Debug for #name {
            #[allow(unreachable_patterns)]
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                match self.0 {
                    #(#arms)*
                    other => ::core::write!(f, "{:#x}", other),
                }
            }
        }
    }
}

fn endian(hw: &TokenTree, endian: Endian) -> TokenStream {
    let variant = type_name(word(Endian::WORDS, endian));
    quote!(#hw::Endian::#variant)
}

/// The constant and methods for `field`, in a type whose member `bytes` holds it.
pub fn accessors(hw: &TokenTree, field: &Field) -> TokenStream {
    let Field {
        offset,
        size,
        shift,
        width,
        ..
    } = *field;
    let (name, endian) = (&*field.name, endian(hw, field.endian));
    let constant = const_name(name);
    let methods = match &field.kind {
        FieldKind::Bytes => array_methods(field),
        FieldKind::Flag => number_methods(field, quote!(bool), quote!(raw != 0), quote!(value)),
        FieldKind::Integer => {
            let integer = unsigned(width);
            number_methods(field, quote!(#integer), quote!(raw as _), quote!(value))
        }
        FieldKind::Enum(values) => {
            let values = type_name(values);
            number_methods(
                field,
                quote!(#values),
                quote!(#values(raw as _)),
                quote!(value.0),
            )
        }
    };
    let doc = doc(None, &format!("Where `{name}` lies."));
    quote! {
        #doc
        pub const #constant: #hw::Field =
            #hw::Field { name: #name, offset: #offset, size: #size, shift: #shift, width: #width, endian: #endian };
        #methods
    }
}

/// `decode` makes a `ty` from the `u64` called `raw`, and `encode` a number from `value`.
fn number_methods(
    field: &Field,
    ty: TokenStream,
    decode: TokenStream,
    encode: TokenStream,
) -> TokenStream {
    let Field { name, width, .. } = field;
    let (constant, get, with) = (
        const_name(name),
        method_name(name),
        format_ident!("with_{}", &**name),
    );
    let get_doc = doc(field.doc.as_deref(), &format!("Reads `{name}`."));
    let with_doc = doc(
        None,
        &format!("Sets `{name}` to the low {width} bits of `value`."),
    );
    quote! {
        #get_doc
        #[inline(always)]
        pub const fn #get(&self) -> #ty {
            let raw = Self::#constant.get(&self.bytes);
            #decode
        }

        #with_doc
        #[inline(always)]
        #[must_use]
        pub const fn #with(mut self, value: #ty) -> Self {
            Self::#constant.set(&mut self.bytes, #encode as u64);
            self
        }
    }
}

fn array_methods(field: &Field) -> TokenStream {
    let Field { name, size, .. } = field;
    let (constant, get) = (const_name(name), method_name(name));
    let (get_mut, with) = (
        format_ident!("{}_mut", &**name),
        format_ident!("with_{}", &**name),
    );
    let get_doc = doc(field.doc.as_deref(), &format!("Borrows `{name}`."));
    let get_mut_doc = doc(None, &format!("Borrows `{name}` to change it."));
    let with_doc = doc(None, &format!("Sets `{name}`."));
    quote! {
        #get_doc
        #[inline(always)]
        pub const fn #get(&self) -> &[u8; #size] {
            Self::#constant.array(&self.bytes)
        }

        #get_mut_doc
        #[inline(always)]
        pub const fn #get_mut(&mut self) -> &mut [u8; #size] {
            Self::#constant.array_mut(&mut self.bytes)
        }

        #with_doc
        #[inline(always)]
        #[must_use]
        pub const fn #with(mut self, value: [u8; #size]) -> Self {
            *self.#get_mut() = value;
            self
        }
    }
}
