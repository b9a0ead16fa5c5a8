//! The one way to declare a C ABI.

/// Defines constants, `#[repr(C)]` structures and a table of a library's functions, and
/// `c_conditions()`, which restates them for [`source`](crate::source).
///
/// A structure is `whole`, a `prefix` of C's or a `suffix` of it. A field is compared with the C
/// member of its name, or the one after `=`, by place, size and signature. Fields whose names start
/// with `_` only take up room, and those of a type named `Unused` have any signature.
#[macro_export]
macro_rules! mirror {
    (
        $(const $kind:ty { $($constant:ident = $value:expr),* $(,)? })*
        $(struct $name:ident $extent:ident { $($field:ident: $type:ty $(= $member:literal)?),* $(,)? })*
        $(
            $(#[$attribute:meta])* extern $table:ident $prefix:literal
            { $(fn $function:ident($($argument:ty),*) $(-> $result:ty)?;)* }
        )?
    ) => {
        $($(#[allow(missing_docs)] pub const $constant: $kind = $value;)*)*
        $(
            #[allow(missing_docs, non_camel_case_types, clippy::pub_underscore_fields)]
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl $crate::CType for $name {
                fn pointee() -> &'static str {
                    concat!("struct ", stringify!($name))
                }
            }

            // SAFETY: so is every field. The binder lets a bound be false.
            unsafe impl $crate::Zeroable for $name where $(for<'a> $type: $crate::Zeroable),* {}

            impl Default for $name where for<'a> Self: $crate::Zeroable {
                #[inline(always)]
                fn default() -> Self {
                    $crate::Zeroable::zeroed()
                }
            }
        )*
        $(
            $(#[$attribute])*
            #[allow(missing_docs, non_snake_case, clippy::pub_underscore_fields)]
            #[derive(Clone, Copy, Debug)]
            pub struct $table {
                $(pub $function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            }

            impl $table {
                /// Finds every function, or names one that is missing.
                pub fn find_in(library: $crate::Library) -> ::std::result::Result<Self, String> {
                    // SAFETY: every field is a pointer to an `unsafe` function.
                    unsafe {
                        Ok(Self { $($function: library.function(concat!($prefix, stringify!($function)))?,)* })
                    }
                }
            }
        )?

        /// C++ conditions that hold if these declarations agree with the headers.
        #[allow(unused_mut, clippy::unnecessary_cast)]
        pub fn c_conditions() -> Vec<String> {
            let mut all = vec![
                $($(format!("(uint64_t)({}) == {}ULL", stringify!($constant), $constant as u64),)*)*
            ];
            $(
                let (c_type, size) = (<$name as $crate::CType>::pointee(), size_of::<$name>());
                let (relation, start) = $crate::mirror!(@extent $extent, c_type, size);
                all.push(format!("sizeof({c_type}) {relation} {size}"));
                $(
                    let member = [$($member,)? stringify!($field).trim_start_matches("r#")][0];
                    if !member.starts_with('_') {
                        let (offset, size) = (::std::mem::offset_of!($name, $field), size_of::<$type>());
                        let value = format!("(({c_type} *)0)->{member}");
                        all.push(format!("offsetof({c_type}, {member}) == {start} + {offset}"));
                        all.push(format!("sizeof({value}) == {size}"));
                        let signature = <$type as $crate::CType>::shape()
                            .filter(|shape| shape.contains("(*)") && stringify!($type) != "Unused");
                        all.extend(signature.map(|ours| format!("agrees<decltype({value}), {ours}>")));
                    }
                )*
            )*
            $($(
                let ours = <unsafe extern "C" fn($($argument),*) $(-> $result)? as $crate::CType>::shape();
                let ours = ours.expect("arguments are integers or pointers");
                all.push(format!("agrees<decltype(&{}{}), {ours}>", $prefix, stringify!($function)));
            )*)?
            all
        }
    };
    (@extent whole, $c_type:ident, $size:ident) => { ("==", 0) };
    (@extent prefix, $c_type:ident, $size:ident) => { (">=", 0) };
    (@extent suffix, $c_type:ident, $size:ident) => { (">=", format!("sizeof({}) - {}", $c_type, $size)) };
}
