//! The arguments of `provider!`, and the spec that they name.

use std::env;
use std::path::PathBuf;

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Ident, LitStr, Token};
use tautline_specs::{Errors, Source, Spec};

const USAGE: &str = r#"expected `builtin = "NAME"`, `path = "FILE.toml"` or `text = "TOML"`"#;

pub struct Input {
    /// The path of `tautline-hw`.
    pub hw: TokenTree,
    origin: Origin,
    argument: LitStr,
}

enum Origin {
    Builtin,
    File(PathBuf),
    Text,
}

impl Parse for Input {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let hw = input.parse()?;
        let key: Ident = input
            .parse()
            .map_err(|error| Error::new(error.span(), USAGE))?;
        input.parse::<Token![=]>()?;
        let argument: LitStr = input.parse()?;
        input.parse::<Option<Token![,]>>()?;
        let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default());
        let origin = match &*key.to_string() {
            "builtin" => Origin::Builtin,
            "path" => Origin::File(package.join(argument.value())),
            "text" => Origin::Text,
            _ => return Err(Error::new(key.span(), USAGE)),
        };
        Ok(Self {
            hw,
            origin,
            argument,
        })
    }
}

impl Input {
    pub fn load(&self) -> syn::Result<Spec> {
        let (argument, span) = (self.argument.value(), self.argument.span());
        let source = match &self.origin {
            Origin::Builtin => tautline_specs::builtin_source(&argument),
            Origin::File(file) => Source::read(file, &argument).map_err(|cause| {
                format!("cannot read {argument} (relative to the package's Cargo.toml): {cause}")
            }),
            Origin::Text => Ok(Source::new("<text>", argument)),
        };
        let source = source.map_err(|message| Error::new(span, message))?;
        tautline_specs::check_one(source).map_err(|errors| compile_errors(&errors))
    }

    /// Makes Cargo rebuild the caller when the file changes.
    pub fn dependency(&self) -> Option<TokenStream> {
        let Origin::File(file) = &self.origin else {
            return None;
        };
        let file = file.to_str().filter(|_| file.is_file())?;
        Some(quote!(
            const _: &[u8] = ::core::include_bytes!(#file);
        ))
    }
}

/// One compiler error for each of a spec's. rustc can only underline the macro call, so the text
/// gives the place.
pub fn compile_errors(errors: &Errors) -> Error {
    let lines = errors.to_string();
    let mut errors = lines
        .lines()
        .map(|line| Error::new(Span::call_site(), line));
    let mut all = errors.next().expect("a failed check has an error");
    all.extend(errors);
    all
}
