//! Setting an application's own providers beside the built-in ones.

/// Declares a [`Registry`](crate::Registry) of the built-in providers and the application's own.
///
/// They then compete in selection by their specs, and run side by side in one endpoint. Each
/// variant names a driver that has been tied to its spec, under [`Reliable`](crate::Reliable) if it
/// is a datagram link.
///
/// ```ignore
/// tautline::registry! {
///     pub enum Providers {
///         Acme(tautline::Reliable<Acme>),
///     }
/// }
///
/// let endpoint = tautline::Config::new().open_in::<Providers>()?;
/// ```
#[macro_export]
macro_rules! registry {
    ($(#[$doc:meta])* $visibility:vis enum $name:ident { $($variant:ident($link:ty)),+ $(,)? }) => {
        $crate::__transport::link_enum! {
            $(#[$doc])* $visibility enum $name { Builtin($crate::Builtin), $($variant($link),)+ }
        }

        const _: () = {
            use ::core::result::Result;
            use ::std::boxed::Box;

            use $crate::__transport::__private::{merge_names, merge_specs};
            use $crate::__transport::{Described, Driver, OpenError, Registry, Setup, Spec, Visitor};

            const ADDED: &[Spec] = &[$(*<$link as Described>::SPEC),+];
            const SPECS: &[Spec] = <$crate::Builtin>::SPECS;
            const COMPILED: &[&str] = <$crate::Builtin>::COMPILED;

            impl Driver for $name {
                fn open(setup: &Setup) -> Result<Self, OpenError> {
                    $(if setup.spec.name == <$link as Described>::SPEC.name {
                        return Ok(Self::$variant(Box::new(Driver::open(setup)?)));
                    })+
                    Ok(Self::Builtin(Box::new(Driver::open(setup)?)))
                }

                $crate::__transport::forward!(Driver, {enum Builtin, $($variant),+});
            }

            impl Registry for $name {
                const SPECS: &'static [Spec] = &merge_specs::<{ SPECS.len() + ADDED.len() }>(SPECS, ADDED);
                const COMPILED: &'static [&'static str] =
                    &merge_names::<{ COMPILED.len() + ADDED.len() }>(COMPILED, ADDED);

                type Local = <$crate::Builtin as Registry>::Local;

                fn into_local(self) -> Result<Self::Local, Self> {
                    match self {
                        Self::Builtin(link) => link.into_local().map_err(|link| Self::Builtin(Box::new(link))),
                        other => Err(other),
                    }
                }

                fn visit<V: Visitor>(self, visitor: V) -> V::Output {
                    match self {
                        Self::Builtin(link) => link.visit(visitor),
                        $(Self::$variant(link) => visitor.visit(*link),)+
                    }
                }
            }
        };
    };
}
