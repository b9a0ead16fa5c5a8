//! The settings of an endpoint.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::engine::FIRST_CREDIT;
use crate::select::Request;

/// What a blocking call does while there is nothing to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Wait {
    /// Polls without pause. It is the fastest, also for senders, and occupies a core.
    Spin,
    /// Polls for up to 50 µs, then sleeps.
    #[default]
    Adaptive,
    /// Sleeps at once.
    Block,
}

/// How to open an endpoint.
///
/// ```
/// use tautline::{Config, Wait};
///
/// let endpoint = Config::new().providers("shm").wait(Wait::Spin).open()?;
/// # Ok::<(), tautline::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(crate) request: Request,
    pub(crate) wait: Wait,
    pub(crate) timeout: Option<Duration>,
    pub(crate) silence: Duration,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) unexpected_limit: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            request: Request::new(),
            wait: Wait::default(),
            timeout: None,
            silence: Duration::from_secs(300),
            ports: None,
            unexpected_limit: 8 << 20,
        }
    }
}

impl Config {
    /// The defaults. The environment fills in whatever selection setting is left unset.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets all that selection asks for: providers, device, capabilities, profile and beta.
    pub fn request(mut self, request: Request) -> Self {
        self.request = request;
        self
    }

    /// Providers in order of preference, or `^` and those to exclude, as `TAUTLINE_PROVIDER`.
    pub fn providers(mut self, list: &str) -> Self {
        self.request = self.request.providers(list);
        self
    }

    /// An RDMA name, an interface, an address or a subnet, as `TAUTLINE_DEVICE`.
    pub fn device(mut self, name: &str) -> Self {
        self.request = self.request.device(name);
        self
    }

    /// How blocking calls wait.
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// How long each blocking call may take. By default there is no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How long a peer that is waited for may leave us without an answer before it counts as
    /// unreachable. The default is five minutes, and [`Duration::MAX`] means for ever. An exit is
    /// reported at once regardless, wherever the kernel or the device can tell.
    pub fn unreachable_after(mut self, silence: Duration) -> Self {
        self.silence = silence;
        self
    }

    /// Confines the ports that socket providers listen on, for a firewall's sake.
    pub fn ports(mut self, ports: RangeInclusive<u16>) -> Self {
        self.ports = Some(ports);
        self
    }

    /// How much of one peer's unreceived messages is held before that peer must wait. Each message
    /// counts as its length plus 256 bytes. The default is 8 MiB, and the least is 1 MiB.
    pub fn unexpected_limit(mut self, bytes: usize) -> Self {
        self.unexpected_limit = bytes.clamp(2 * FIRST_CREDIT, isize::MAX as usize / 2);
        self
    }
}
