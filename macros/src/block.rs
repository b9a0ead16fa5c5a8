//! A `#[repr(C)]` type for each block of registers, and a value type for each register.

use proc_macro2::{TokenStream, TokenTree};
use quote::{format_ident, quote};
use tautline_specs::{Access, Barrier, Block, Register, word};

use crate::entry;
use crate::names::{doc, method_name, type_name, unsigned};

pub fn items(hw: &TokenTree, block: &Block) -> TokenStream {
    let name = type_name(&block.name);
    let doc = doc(
        block.doc.as_deref(),
        &format!(
            "The register block `{}`, for use with `Registers`.",
            block.name
        ),
    );
    let mut end = 0;
    let members = block.registers.iter().map(|register| {
        let gap = register.offset - std::mem::replace(&mut end, register.offset + register.size);
        let gap_name = format_ident!("_before_{}", &*register.name);
        let (member, cell) = (method_name(&register.name), cell(hw, register));
        quote!(#gap_name: [u8; #gap], #member: #cell,)
    });
    let registers = block
        .registers
        .iter()
        .map(|register| register_items(hw, block, register));
    quote! {
        #doc
        #[allow(dead_code)]
        #[repr(C)]
        pub struct #name {
            #(#members)*
        }

        #(#registers)*
    }
}

/// The volatile-register type that states the register's width and rights.
fn cell(hw: &TokenTree, register: &Register) -> TokenStream {
    let word = unsigned(register.size as u32 * 8);
    let cell = match register.access {
        Access::ReadOnly | Access::ClearOnRead => quote!(RO),
        Access::WriteOnly => quote!(WO),
        Access::ReadWrite | Access::WriteOneToClear => quote!(RW),
    };
    quote!(#hw::__private::volatile_register::#cell<#word>)
}

fn register_items(hw: &TokenTree, block: &Block, register: &Register) -> TokenStream {
    let (block_name, name) = (type_name(&block.name), type_name(&block.type_of(register)));
    let (member, cell, offset) = (
        method_name(&register.name),
        cell(hw, register),
        register.offset,
    );
    let doc = doc(
        register.doc.as_deref(),
        &format!(
            "A value of the register `{}` in `{}`.",
            register.name, block.name
        ),
    );
    let layout = entry::layout(hw, &name, register.size, &register.fields);
    let [before, after] = [&register.before, &register.after].map(|list| barriers(hw, list));
    let rights: &[_] = match register.access {
        Access::ReadOnly => &["Readable"],
        Access::WriteOnly => &["Writable"],
        Access::ReadWrite => &["Readable", "Writable"],
        Access::ClearOnRead => &["ClearOnRead"],
        Access::WriteOneToClear => &["Readable", "WriteOneToClear"],
    };
    let rights = rights.iter().map(|right| format_ident!("{right}"));
    quote! {
        #doc
        #layout

        impl #hw::register::Register for #name {
            type Block = #block_name;
            type Cell = #cell;
            const OFFSET: usize = #hw::__private::memoffset::offset_of!(#block_name, #member);
            const BEFORE: &'static [#hw::Barrier] = #before;
            const AFTER: &'static [#hw::Barrier] = #after;
        }
        #(impl #hw::register::#rights for #name {})*

        const _: () = ::core::assert!(<#name as #hw::register::Register>::OFFSET == #offset);
    }
}

fn barriers(hw: &TokenTree, list: &[Barrier]) -> TokenStream {
    let names = list
        .iter()
        .map(|barrier| type_name(word(Barrier::WORDS, *barrier)));
    quote!(&[#(#hw::Barrier::#names),*])
}
