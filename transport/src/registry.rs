//! Sets of providers that selection chooses among, and the macros that make them.

use crate::{Driver, Spec, Transport};

/// Something to run on a link's own type.
pub trait Visitor {
    /// What it returns.
    type Output;

    /// Runs it.
    fn visit<T: Transport + 'static>(self, link: T) -> Self::Output;
}

/// A link of any provider in a set. [`Driver::open`] opens the one that the setup's spec names.
pub trait Registry: Driver + Transport + 'static {
    /// The specs in selection order, also those whose drivers were left out of the build.
    const SPECS: &'static [Spec];

    /// The names of those that were not.
    const COMPILED: &'static [&'static str];

    /// The provider for peers on this host. It is kept out of the enum, since a jump through that
    /// would show in its latency.
    type Local: Transport;

    /// Takes the link out if it is the [`Local`](Self::Local) one.
    ///
    /// # Errors
    ///
    /// The link, if it is another.
    fn into_local(self) -> Result<Self::Local, Self>;

    /// Hands the link to `visitor`.
    fn visit<V: Visitor>(self, visitor: V) -> V::Output;
}

/// Whether a registry has the driver of a spec.
pub const fn is_compiled<R: Registry>(spec: &Spec) -> bool {
    let mut names = R::COMPILED;
    while let [name, rest @ ..] = names {
        if name.eq_ignore_ascii_case(spec.name) {
            return true;
        }
        names = rest;
    }
    false
}

/// The specs of `base` and `added`, in selection order. `N` is their number.
#[doc(hidden)]
pub const fn merge_specs<const N: usize>(base: &[Spec], added: &[Spec]) -> [Spec; N] {
    let (mut all, mut len) = ([base[0]; N], 0);
    while len < N {
        let spec = if len < base.len() {
            base[len]
        } else {
            added[len - base.len()]
        };
        let mut at = 0;
        while at < len {
            assert!(
                !all[at].name.eq_ignore_ascii_case(spec.name),
                "two providers have one name"
            );
            at += 1;
        }
        while at > 0 && all[at - 1].priority < spec.priority {
            all[at] = all[at - 1];
            at -= 1;
        }
        all[at] = spec;
        len += 1;
    }
    all
}

/// The names in `base`, and those of `added`. `N` is their number.
#[doc(hidden)]
pub const fn merge_names<const N: usize>(
    base: &[&'static str],
    added: &[Spec],
) -> [&'static str; N] {
    let (mut all, mut at) = ([""; N], 0);
    while at < N {
        all[at] = if at < base.len() {
            base[at]
        } else {
            added[at - base.len()].name
        };
        at += 1;
    }
    all
}

/// Generates a provider's module `spec`, as `tautline_hw::provider!` does, and ties its driver to it.
///
/// `driver!(Acme, path = "acme.toml")` implements [`Described`](crate::Described) for `Acme`. For
/// each capability that the spec does not claim, it implements the traits so that the engine
/// emulates it. One that the spec claims fails to compile until the driver implements them:
///
/// | Capability | Traits |
/// |---|---|
/// | `wait_fd` | [`Wait`](crate::Wait) |
/// | `rma` | [`Memory`](crate::Memory), [`Rma`](crate::Rma), [`Bulk`](crate::Bulk) |
/// | `atomic` | [`RemoteAtomics`](crate::RemoteAtomics) |
#[macro_export]
macro_rules! driver {
    ($($arguments:tt)*) => {
        $crate::__private::driver!($crate $($arguments)*);
    };
}

/// Declares an enum of links, with every method passed on to the variant.
#[doc(hidden)]
#[macro_export]
macro_rules! link_enum {
    ($(#[$doc:meta])* $visibility:vis enum $name:ident { $($(#[$cfg:meta])* $variant:ident($link:ty),)* }) => {
        $(#[$doc])*
        #[allow(missing_docs)]
        $visibility enum $name { $($(#[$cfg])* $variant(::std::boxed::Box<$link>),)* }

        impl ::core::fmt::Debug for $name {
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }

        $crate::link_enum! { @impls $name {enum $($(#[$cfg])* $variant),*} }
    };
    (@impls $name:ident $to:tt) => {
        impl $crate::Transport for $name { $crate::forward!(Transport, $to); }
        impl $crate::Wait for $name { $crate::forward!(Wait, $to); }
        impl $crate::Bulk for $name { $crate::forward!(Bulk, $to); }
        // SAFETY: every call goes to the one link inside, which keeps the trait's promises.
        unsafe impl $crate::Memory for $name { $crate::forward!(Memory, $to); }
        // SAFETY: as above.
        unsafe impl $crate::Rma for $name { $crate::forward!(Rma, $to); }
    };
}

/// Implements the traits of `rma` for a link that leaves all of it to the engine.
#[doc(hidden)]
#[macro_export]
macro_rules! no_rma {
    ($link:ty $(where $($generics:tt)+)?) => {
        impl<$($($generics)+)?> $crate::Bulk for $link {}

        // SAFETY: it opens no memory.
        unsafe impl<$($($generics)+)?> $crate::Memory for $link {
            unsafe fn register_mr(
                &mut self, _: $crate::PeerId, _: $crate::DestBuf<'_>, _: $crate::Access,
            ) -> ::core::option::Option<$crate::Mr> {
                ::core::option::Option::None
            }

            fn deregister_mr(&mut self, _: $crate::Mr, _: bool) {}
        }

        // SAFETY: it starts nothing.
        unsafe impl<To, $($($generics)+)?> $crate::Rma<To> for $link {
            unsafe fn one_sided(
                &mut self, _: &To, _: $crate::RemoteKey, _: u64, _: $crate::OneSided<'_>, _: u64,
            ) -> $crate::Started {
                $crate::Started::Unsupported
            }
        }
    };
}
