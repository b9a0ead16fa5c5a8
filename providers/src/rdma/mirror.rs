//! Declarations of C types and constants that a C compiler can check.

/// Defines `#[repr(C)]` structs and constants, and `c_assertions()`, which restates them in C.
///
/// A struct that the library allocates may be declared `prefix`, and then stops early. A field is
/// compared with the C member of its name, or the one after `=`. Fields that start with `_` only
/// take up room.
macro_rules! mirror {
    (
        $(const $constant:ident: $kind:ty = $value:expr;)*
        $(struct $name:ident $extent:ident { $($field:ident: $type:ty $(= $member:literal)?),* $(,)? })*
    ) => {
        $(#[allow(missing_docs)] pub const $constant: $kind = $value;)*
        $(
            #[allow(missing_docs, non_camel_case_types, clippy::pub_underscore_fields)]
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                #[inline(always)]
                fn default() -> Self {
                    // SAFETY: it holds integers, raw pointers and optional function pointers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C conditions that hold if these declarations agree with rdma-core's headers.
        pub fn c_assertions() -> Vec<String> {
            let mut all = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $(
                let c_type = concat!("struct ", stringify!($name));
                let relation = mirror!(@relation $extent);
                all.push(format!("sizeof({c_type}) {relation} {}", size_of::<$name>()));
                $(
                    let member = [$($member,)? stringify!($field)][0];
                    if !member.starts_with('_') {
                        let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                        all.push(format!("offsetof({c_type}, {member}) == {offset}"));
                        all.push(format!("sizeof((({c_type} *)0)->{member}) == {size}"));
                    }
                )*
            )*
            all
        }
    };
    (@relation whole) => { "==" };
    (@relation prefix) => { ">=" };
}
