//! The arguments of `provider!`, and the spec that they name.

use std::{env, path::PathBuf};

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Ident, LitStr, Token};
use tautline_specs::{Errors, Source, Spec};

const USAGE: &str = r#"expected `builtin = "NAME"` or `path = "FILE.toml"`"#;

pub struct Input {
    /// The path of `tautline-hw`.
    pub hw: TokenTree,
    argument: LitStr,
    /// The file, unless the spec is built in.
    file: Option<PathBuf>,
}

impl Parse for Input {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let hw = input.parse()?;
        let key: Ident = input
            .parse()
            .map_err(|error| Error::new(error.span(), USAGE))?;
        if key != "builtin" && key != "path" {
            return Err(Error::new(key.span(), USAGE));
        }
        input.parse::<Token![=]>()?;
        let argument: LitStr = input.parse()?;
        input.parse::<Option<Token![,]>>()?;
        let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default());
        let file = (key == "path").then(|| package.join(argument.value()));
        Ok(Self { hw, argument, file })
    }
}

impl Input {
    pub fn load(&self) -> syn::Result<Spec> {
        let (name, span) = (self.argument.value(), self.argument.span());
        let source = match &self.file {
            Some(file) => Source::read(file, &name).map_err(|cause| {
                format!("cannot read {name} (relative to the package's Cargo.toml): {cause}")
            }),
            None => tautline_specs::builtin_source(&name),
        };
        let source = source.map_err(|message| Error::new(span, message))?;
        let mut specs =
            tautline_specs::check([source]).map_err(|errors| compile_errors(span, &errors))?;
        Ok(specs.remove(0))
    }

    /// Makes Cargo rebuild the caller when the file changes.
    pub fn dependency(&self) -> Option<TokenStream> {
        let file = self.file.as_ref().filter(|file| file.is_file())?.to_str()?;
        Some(quote!(
            const _: &[u8] = ::core::include_bytes!(#file);
        ))
    }
}

/// One compiler error for each of a spec's. rustc can only underline the macro call, so the text gives the place.
pub fn compile_errors(span: Span, errors: &Errors) -> Error {
    let lines = errors.to_string();
    let mut errors = lines.lines().map(|line| Error::new(span, line));
    let mut all = errors.next().expect("a failed check has an error");
    all.extend(errors);
    all
}
