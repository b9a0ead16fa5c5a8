//! The macro that turns a spec into code.

/// Generates a provider's constants and typed accessors from its spec.
///
/// It takes `path = "acme.toml"` for a file, relative to the package's `Cargo.toml`, `builtin =
/// "shm"` for a spec that ships with Tautline, or `text = "..."` for the TOML itself. Give the call
/// a module of its own. `docs/spec-format.md` describes the schema and every generated item.
///
/// A faulty spec fails to compile, with the file, line and cause of each fault.
///
/// ```
/// mod spec {
///     tautline_hw::provider!(builtin = "mlx5-direct");
/// }
/// use spec::{Control, Opcode, SPEC};
/// use zerocopy::IntoBytes;
///
/// let control = Control::new().with_opcode(Opcode::SEND).with_qpn(0x42);
/// assert_eq!(control.as_bytes()[3..7], [0x0a, 0, 0, 0x42]);
/// assert_eq!(SPEC.name, "mlx5-direct");
/// ```
#[macro_export]
macro_rules! provider {
    ($($arguments:tt)*) => {
        $crate::__private::provider!($crate $($arguments)*);
    };
}

/// What generated code needs, so that its crate depends on nothing but this one.
pub mod __private {
    pub use memoffset;
    pub use tautline_descriptor as descriptor;
    pub use tautline_macros::provider;
    pub use volatile_register;
    pub use zerocopy;

    pub use crate::entry::assert_layout;
}
