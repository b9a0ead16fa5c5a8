//! Declares items together with the C expressions that must hold of them.

use crate::{constants, records, tables};

/// A C condition, and the first release whose headers it applies to.
pub(crate) struct Fact {
    pub since: u32,
    pub holds: String,
}

pub(crate) fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! constants {
    ($(since $major:literal, $minor:literal { $($type:ty { $($name:ident = $value:expr),* $(,)? })* })*) => {
        $($($(pub const $name: $type = $value;)*)*)*

        pub(crate) fn facts() -> Vec<$crate::mirror::Fact> {
            vec![$($($($crate::mirror::Fact {
                since: $crate::version($major, $minor),
                holds: format!("(uint64_t)({}) == {}ULL", stringify!($name), $name as u64),
            },)*)*)*]
        }
    };
}

/// `fixed` structures must have the C size, and `growing` ones must not exceed it.
macro_rules! structures {
    (@size fixed) => { "==" };
    (@size growing) => { ">=" };
    ($($growth:ident $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }
        )*

        pub(crate) fn facts() -> Vec<$crate::mirror::Fact> {
            let mut facts = Vec::new();
            $(
                let name = stringify!($name);
                let relation = structures!(@size $growth);
                facts.push(format!("sizeof(struct {name}) {relation} {}", size_of::<$name>()));
                $(
                    let field = stringify!($field).trim_start_matches("r#");
                    let offset = std::mem::offset_of!($name, $field);
                    let size = $crate::mirror::size_of_field(|value: &$name| &value.$field);
                    facts.push(format!("offsetof(struct {name}, {field}) == {offset}"));
                    facts.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
                )*
            )*
            facts.into_iter().map(|holds| $crate::mirror::Fact { since: 0, holds }).collect()
        }
    };
}

/// C source that compiles only if the libfabric headers in use agree with every constant, size
/// and offset here.
pub fn c_assertions() -> String {
    let headers = "fabric fi_atomic fi_cm fi_collective fi_ext fi_tagged providers/fi_prov";
    let includes = headers
        .split(' ')
        .map(|name| format!("#include <rdma/{name}.h>\n"));
    let offset = records::CQ_ERR_SRC_ADDR;
    let appended = vec![Fact {
        since: crate::version(1, 20),
        holds: format!("offsetof(struct fi_cq_err_entry, src_addr) == {offset}"),
    }];
    let facts = [
        constants::facts(),
        records::facts(),
        tables::facts(),
        appended,
    ];
    let assertions = facts.into_iter().flatten().map(|Fact { since, holds }| {
        format!(
            "#if FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= {since}\n\
             _Static_assert({holds}, \"{holds}\");\n#endif\n"
        )
    });
    includes.chain(assertions).collect()
}
