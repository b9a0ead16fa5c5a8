//! Generated forwarding. Each trait's methods are listed once, so a wrapper cannot miss one.

/// Inside an `impl` of one of the kit's traits, defines every method as a call on something else:
/// `forward!(Wait, {.inner})` for a field, or `forward!(Wait, {enum A, B})` for an enum's variants.
#[macro_export]
macro_rules! forward {
    (Driver, $to:tt) => { $crate::forward! { @methods $to #[inline]
        [&] fn locator() -> ::std::vec::Vec<u8>;
        [&] fn lacks() -> $crate::Caps;
    } };
    (Transport, $to:tt) => { $crate::forward! { @methods $to #[inline(never)]
        [&] fn reaches(address: &$crate::Address) -> bool;
        [&mut] fn connect(peer: $crate::PeerId, address: &$crate::Address, own: &$crate::Address)
            -> ::core::result::Result<(), $crate::Loss>;
        [&mut] fn disconnect(peer: $crate::PeerId) -> ();
        [&] fn route(peer: $crate::PeerId) -> $crate::Route;
        [&mut] fn try_send(to: $crate::PeerId, frame: $crate::Frame<'_>, more: bool)
            -> ::core::result::Result<(), $crate::Busy>;
        [&mut] fn poll(sink: &mut impl $crate::Sink) -> bool;
        [&mut] fn poll_hot(patience: u32, sink: &mut impl $crate::Sink) -> ();
        [&mut] fn is_settled(peer: $crate::PeerId) -> bool;
        [&mut] fn flush() -> ();
        [&mut] fn tick(now: ::core::time::Duration, sink: &mut impl $crate::Sink) -> ();
        [&] fn has_backlog(peer: $crate::PeerId) -> bool;
        [&] fn counters() -> $crate::LinkCounters;
    } };
    (Wait, $to:tt) => { $crate::forward! { @methods $to #[inline]
        [&] fn wait_fds() -> ::std::vec::Vec<::std::os::fd::BorrowedFd<'_>>;
        [&mut] fn arm() -> $crate::Arm;
        [&mut] fn disarm() -> ();
    } };
    (Memory, $to:tt) => { $crate::forward! { @methods $to #[inline]
        [&mut] unsafe fn expose(to: $crate::PeerId, memory: $crate::Landing<'_>, access: $crate::Access)
            -> ::core::option::Option<$crate::Exposure>;
        [&mut] fn share(to: $crate::PeerId, exposure: &$crate::Exposure) -> bool;
        [&mut] fn conceal(exposure: $crate::Exposure, is_idle: bool) -> ();
    } };
    (Rma, $to:tt) => { $crate::forward! { @methods $to #[inline(never)]
        [&mut] unsafe fn one_sided(
            to: &$crate::PeerId, remote: $crate::Remote, offset: u64, operation: $crate::OneSided<'_>, token: u64
        ) -> $crate::Started;
    } };
    (Bulk, $to:tt) => { $crate::forward! { @methods $to #[inline]
        [&mut] fn plan(
            from: $crate::PeerId, source: ::core::option::Option<$crate::Remote>,
            into: ::core::option::Option<$crate::Landing<'_>>, len: usize
        ) -> $crate::Plan;
    } };

    // All but `admit`, which is what a wrapper of a sink is for.
    (Sink, {$($path:tt)+}) => {
        #[inline(always)]
        fn frames<'f>(
            &mut self, from: $crate::PeerId, frames: impl ::core::iter::Iterator<Item = $crate::Received<'f>>,
        ) -> usize {
            self $($path)+ .frames(from, frames)
        }

        $crate::forward! { @methods {$($path)+} #[inline(always)]
            [&mut] fn frame(from: $crate::PeerId, kind: u8, word: u64, payload: $crate::Payload<'_>) -> ();
            [&] fn is_sated() -> bool;
            [&mut] fn landing(from: $crate::PeerId) -> ::core::option::Option<$crate::Landing<'_>>;
            [&mut] fn landed(from: $crate::PeerId, len: usize) -> ();
            [&mut] fn finished(token: u64, outcome: $crate::Started) -> ();
            [&mut] fn lost(peer: $crate::PeerId, loss: $crate::Loss) -> ();
            [&mut] fn starved(why: ::std::string::String) -> ();
        }
    };

    (@methods $to:tt #[$inline:meta]) => {};
    (@methods $to:tt #[$inline:meta]
        [& $($mut:ident)?] $($word:ident)+ ($($argument:ident: $type:ty),*) -> $output:ty; $($rest:tt)*
    ) => {
        $crate::forward! { @method $to #[$inline] [$($mut)?] $($word)+ ($($argument: $type),*) -> $output }
        $crate::forward! { @methods $to #[$inline] $($rest)* }
    };
    (@method $to:tt #[$inline:meta] [$($mut:ident)?] fn $name:ident ($($argument:ident: $type:ty),*) -> $output:ty) => {
        #[$inline]
        #[allow(unused_variables, reason = "an enum may have no variant")]
        fn $name(&$($mut)? self, $($argument: $type),*) -> $output {
            $crate::forward!(@call self $to [ref $($mut)? inner] inner $name ($($argument),*))
        }
    };
    (@method $to:tt #[$inline:meta] [mut] unsafe fn $name:ident ($($argument:ident: $type:ty),*) -> $output:ty) => {
        #[$inline]
        #[allow(unused_variables, unused_unsafe, reason = "an enum may have no variant")]
        unsafe fn $name(&mut self, $($argument: $type),*) -> $output {
            // SAFETY: the caller's promise is the one that the inner call needs.
            unsafe { $crate::forward!(@call self $to [ref mut inner] inner $name ($($argument),*)) }
        }
    };
    (@call $self:ident {enum $($(#[$cfg:meta])* $variant:ident),*} [$binding:pat] $inner:ident $name:ident $arguments:tt) => {
        match *$self { $($(#[$cfg])* Self::$variant($binding) => $inner.$name $arguments,)* }
    };
    (@call $self:ident {$($path:tt)+} $binding:tt $inner:ident $name:ident $arguments:tt) => {
        $self $($path)+ .$name $arguments
    };
}
