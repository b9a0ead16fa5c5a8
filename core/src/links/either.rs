//! The enum that holds any one built-in driver.

/// Declares `Link`, with a variant for each driver whose feature is on.
macro_rules! links {
    ($($feature:literal => $variant:ident($driver:ty),)*) => {
        use tautline_hw::shared::{Landing, Mapping};
        use tautline_transport::Access;
use tautline_transport::Address;
use tautline_transport::Arm;
use tautline_transport::Busy;
use tautline_transport::Caps;
use tautline_transport::Driver;
use tautline_transport::Exposure;
use tautline_transport::Frame;
use tautline_transport::LinkCounters;
use tautline_transport::Loss;
use tautline_transport::OneSided;
use tautline_transport::OpenError;
use tautline_transport::PeerId;
use tautline_transport::Remote;
use tautline_transport::Route;
use tautline_transport::Setup;
use tautline_transport::Sink;
use tautline_transport::Started;
use tautline_transport::Transport;

        use crate::open::{App, Launch};

        /// One built-in provider, chosen at run time.
        #[derive(Debug)]
        pub(crate) enum Link {
            $(#[cfg(feature = $feature)] $variant(Box<$driver>),)*
        }

        macro_rules! each {
            ($link:expr, $driver_name:pat => $body:expr) => {
                match $link {
                    $(#[cfg(feature = $feature)] Link::$variant($driver_name) => $body,)*
                }
            };
        }

        impl Link {
            /// Starts an app on the driver's own type, or on [`Auto`] if there are several.
            pub fn run<A: App>(links: Vec<Link>, launch: Launch<'_, A>) -> crate::Result<A::Output> {
                match <[Link; 1]>::try_from(links) {
                    Ok([link]) => each!(link, driver => launch.on(*driver)),
                    Err(links) => launch.on(Auto::new(links)),
                }
            }
        }

        impl Driver for Link {
            fn open(setup: &Setup) -> Result<Self, OpenError> {
                match setup.spec.select.feature {
                    $(#[cfg(feature = $feature)]
                    Some($feature) => Ok(Link::$variant(Box::new(Driver::open(setup)?))),)*
                    _ => Err(OpenError(format!("this build has no driver for {}", setup.spec.name))),
                }
            }

            fn locator(&self) -> Vec<u8> {
                each!(*self, ref driver => driver.locator())
            }

            fn lacks(&self) -> Option<Caps> {
                each!(*self, ref driver => driver.lacks())
            }
        }

        // SAFETY: every call goes to the one driver inside, which keeps the trait's promises.
        #[allow(unused_variables, unused_unsafe, reason = "a build may have no driver")]
        unsafe impl Transport for Link {
            either::forward! {
                &self:
                fn reaches(address: &Address) -> bool;
                fn route(peer: PeerId) -> Route;
                fn wait_fds() -> Vec<std::os::fd::BorrowedFd<'_>>;
                fn has_backlog(peer: PeerId) -> bool;
                fn counters() -> LinkCounters;
            }
            either::forward! {
                &mut self:
                fn connect(peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss>;
                fn disconnect(peer: PeerId) -> ();
                fn try_send(to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy>;
                fn flush() -> ();
                fn poll(sink: &mut impl Sink) -> bool;
                fn tick(now: std::time::Duration, sink: &mut impl Sink) -> ();
                fn arm() -> Arm;
                fn disarm() -> ();
                fn is_settled(peer: PeerId) -> bool;
                fn allocate(len: usize) -> Option<std::io::Result<Mapping>>;
                fn release(memory: Landing<'_>) -> ();
                fn conceal(to: PeerId, exposure: Exposure) -> ();
            }
            either::forward! {
                unsafe:
                fn register(memory: Landing<'_>) -> ();
                fn expose(to: PeerId, memory: Landing<'_>, access: Access) -> Option<Exposure>;
                fn one_sided(peer: PeerId, remote: Remote, offset: u64, operation: OneSided<'_>, token: u64) -> Started;
            }
        }
    };
}

macro_rules! forward {
    (&self: $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> $output {
            each!(*self, ref driver => driver.$name($($argument),*))
        }
    )*};
    (&mut self: $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[inline(never)]
        fn $name(&mut self, $($argument: $type),*) -> $output {
            each!(*self, ref mut driver => driver.$name($($argument),*))
        }
    )*};
    (unsafe: $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        unsafe fn $name(&mut self, $($argument: $type),*) -> $output {
            // SAFETY: the caller's promise covers the driver's.
            unsafe { each!(*self, ref mut driver => driver.$name($($argument),*)) }
        }
    )*};
}

pub(super) use forward;
pub(super) use links;
