//! Opening a provider.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::loss::OpenError;
use crate::os::Clock;
use crate::{Caps, Device, Identity, Spec};

/// What a provider is opened with.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The spec that selection chose. It matters to a module that serves several.
    pub spec: &'static Spec,
    /// The device that selection chose.
    pub device: Device,
    /// Who this endpoint is.
    pub identity: Identity,
    /// False if the program's calls only ever spin. A wake-up may then come a little late.
    pub sleeps: bool,
    /// The ports that sockets may listen on, or `None` for any.
    pub ports: Option<RangeInclusive<u16>>,
    /// How long a peer may stay silent before it counts as unreachable.
    pub silence: Duration,
    /// Where the time comes from.
    pub clock: Clock,
}

/// A link of either kind that an endpoint can open.
pub trait Driver: Sized {
    /// Attaches to the device.
    ///
    /// # Errors
    ///
    /// When the device, a library, a privilege or a resource is missing.
    fn open(setup: &Setup) -> Result<Self, OpenError>;

    /// This link's entry in the endpoint's address; see [`crate::Address::MAX_IFACE_ADDRESS`].
    fn iface_address(&self) -> Vec<u8>;

    /// The capabilities that the spec claims but this device or library turns out to lack.
    fn missing_caps(&self) -> Caps {
        Caps::NONE
    }
}
