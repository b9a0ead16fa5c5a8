//! Generated forwarding. Each trait's methods are listed once, so a wrapper cannot miss one.

/// Inside an `impl` of one of the kit's traits, defines every method as a call on something else:
/// `forward!(Wait, {.inner})` for a field, or `forward!(Wait, {enum A, B})` for an enum's variants.
#[macro_export]
macro_rules! forward {
    (Driver, $to:tt) => { $crate::forward! { @methods $to #[inline]
        [&] fn iface_address() -> ::std::vec::Vec<u8>;
        [&] fn missing_caps() -> $crate::Caps;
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
        [&mut] fn poll_hot(spins: u32, sink: &mut impl $crate::Sink) -> bool;
        [&mut] fn is_flushed(peer: $crate::PeerId) -> bool;
        [&mut] fn flush() -> ();
        [&mut] fn tick(now: ::core::time::Duration, sink: &mut impl $crate::Sink) -> ();
        [&] fn has_backlog(peer: $crate::PeerId) -> bool;
        [&] fn listening_port() -> ::core::option::Option<u16>;
        [&mut] fn adopt(socket: $crate::os::Socket, request: &$crate::connection::Hello)
            -> ::core::option::Option<$crate::os::Socket>;
        [&mut] fn is_stuck(peer: $crate::PeerId) -> bool;
        [&] fn counters() -> $crate::LinkCounters;
    } };
    (Wait, $to:tt) => { $crate::forward! { @methods $to #[inline]
        [&] fn wait_fds() -> ::std::vec::Vec<::std::os::fd::BorrowedFd<'_>>;
        [&mut] fn arm() -> $crate::Arm;
        [&mut] fn disarm() -> ();
    } };
    (Memory, $to:tt) => { $crate::forward! { @methods $to #[inline]
        [&mut] unsafe fn register_mr(to: $crate::PeerId, memory: $crate::DestBuf<'_>, access: $crate::Access)
            -> ::core::option::Option<$crate::Mr>;
        [&mut] unsafe fn register_source(to: $crate::PeerId, memory: $crate::DestBuf<'_>)
            -> ::core::option::Option<$crate::Mr>;
        [&mut] fn share(to: $crate::PeerId, mr: &$crate::Mr) -> bool;
        [&mut] fn deregister_mr(mr: $crate::Mr, is_idle: bool) -> ();
    } };
    (Rma, $to:tt) => { $crate::forward! { @methods $to #[inline(never)]
        [&mut] unsafe fn one_sided(
            to: &$crate::PeerId, remote: $crate::RemoteKey, offset: u64, operation: $crate::OneSided<'_>, token: u64
        ) -> $crate::Started;
    } };
    (Bulk, $to:tt) => { $crate::forward! { @methods $to #[inline]
        [&mut] fn is_better_offered(to: $crate::PeerId, len: usize) -> bool;
        [&mut] fn plan(
            from: $crate::PeerId, source: ::core::option::Option<$crate::RemoteKey>,
            into: ::core::option::Option<$crate::DestBuf<'_>>, len: usize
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
            [&mut] fn frame(from: $crate::PeerId, kind: u8, word: u64, payload: $crate::SourceBuf<'_>) -> ();
            [&] fn stops_polling() -> bool;
            [&mut] fn dest_buf(from: $crate::PeerId) -> ::core::option::Option<$crate::DestBuf<'_>>;
            [&mut] fn wrote(from: $crate::PeerId, len: usize) -> ();
            [&mut] fn finished(token: u64, outcome: $crate::Started) -> ();
            [&mut] fn lost(peer: $crate::PeerId, loss: $crate::Loss) -> ();
            [&mut] fn rerouted(peer: $crate::PeerId, route: &$crate::Route, change: $crate::Change) -> ();
            [&mut] fn out_of_resources(why: ::std::string::String) -> ();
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
