//! The settings of an endpoint.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::engine::{FIRST_CREDIT, Limits};
use crate::select::{InputError, Request, variable};

/// Sums of a few such limits do not overflow.
const MAX_LIMIT: usize = usize::MAX / 16;
pub(crate) const DEFAULT_SILENCE: Duration = Duration::from_secs(300);

/// Who moves an endpoint's traffic between its program's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Progress {
    /// One thread of the process does, whenever the program has stopped polling. While it polls, its
    /// calls take no lock.
    #[default]
    Auto,
    /// Nobody does, and no thread is started. It suits an isolated core that always polls.
    Manual,
}

impl Progress {
    /// What `TAUTLINE_PROGRESS` asks for, or else the default.
    ///
    /// # Errors
    ///
    /// If it is neither `auto` nor `manual`.
    pub fn from_env() -> Result<Self, InputError> {
        let Some(word) = variable("TAUTLINE_PROGRESS") else {
            return Ok(Self::default());
        };
        match word.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "manual" => Ok(Self::Manual),
            _ => Err(InputError::new(format!(
                "TAUTLINE_PROGRESS is {word:?}; use auto or manual"
            ))),
        }
    }
}

fn silence_from_env() -> Result<Duration, InputError> {
    let Some(text) = variable("TAUTLINE_UNREACHABLE_AFTER") else {
        return Ok(DEFAULT_SILENCE);
    };
    let seconds = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let never = text.eq_ignore_ascii_case("never").then_some(Duration::MAX);
    seconds.filter(|time| !time.is_zero()).or(never).ok_or_else(|| {
        InputError::new(format!(
            "TAUTLINE_UNREACHABLE_AFTER is {text:?}; give a number of seconds above zero, or never"
        ))
    })
}

/// `TAUTLINE_PORTS`, or else the range that libfabric's `tcp` has been given.
fn ports_from_env() -> Result<Option<RangeInclusive<u16>>, InputError> {
    let names = ["FI_TCP_PORT_LOW_RANGE", "FI_TCP_PORT_HIGH_RANGE"];
    // To libfabric, zero means no bound.
    let bounds = names.map(|name| variable(name).filter(|value| value != "0"));
    let (source, text) = match (variable("TAUTLINE_PORTS"), bounds) {
        (Some(text), _) => ("TAUTLINE_PORTS".into(), text),
        (None, [None, None]) => return Ok(None),
        (None, [low, high]) => {
            let (low, high) = (low.unwrap_or("1024".into()), high.unwrap_or("65535".into()));
            (names.join(" to "), format!("{low}-{high}"))
        }
    };
    let (low, high) = text.split_once(['-', ':']).unwrap_or((&text, &text));
    match [low, high].map(|port| port.trim().parse()) {
        [Ok(low @ 1..), Ok(high)] if low <= high => Ok(Some(low..=high)),
        _ => Err(InputError::new(format!(
            "{source} is {text:?}; give LOW-HIGH, two ports from 1 to 65535 with the lower first"
        ))),
    }
}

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
    progress: Option<Progress>,
    silence: Option<Duration>,
    ports: Option<RangeInclusive<u16>>,
    unexpected_limit: Option<usize>,
    total_unexpected_limit: Option<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            request: Request::new(),
            wait: Wait::default(),
            timeout: None,
            progress: None,
            silence: None,
            ports: None,
            unexpected_limit: None,
            total_unexpected_limit: None,
        }
    }
}

impl Config {
    /// The defaults. The environment fills in whatever it has a variable for and is left unset.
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

    /// RDMA names, interfaces, addresses or subnets, or `^` and those to exclude, as `TAUTLINE_DEVICE`.
    pub fn device(mut self, name: &str) -> Self {
        self.request = self.request.device(name);
        self
    }

    /// How blocking calls wait.
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// Who makes progress between calls, as `TAUTLINE_PROGRESS`.
    pub fn progress(mut self, progress: Progress) -> Self {
        self.progress = Some(progress);
        self
    }

    pub(crate) fn chosen_progress(&self) -> Result<Progress, InputError> {
        self.progress.map_or_else(Progress::from_env, Ok)
    }

    pub(crate) fn chosen_ports(&self) -> Result<Option<RangeInclusive<u16>>, InputError> {
        self.ports
            .clone()
            .map_or_else(ports_from_env, |ports| Ok(Some(ports)))
    }

    pub(crate) fn silence(&self) -> Result<Duration, InputError> {
        self.silence.map_or_else(silence_from_env, Ok)
    }

    /// How long each blocking call may take. By default there is no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How long a peer that is waited for may leave us without an answer before it counts as
    /// unreachable, as `TAUTLINE_UNREACHABLE_AFTER`. A peer that computes still answers, unless its
    /// progress is [manual](Progress::Manual). The default is five minutes, and [`Duration::MAX`] means
    /// for ever. An exit is reported at once regardless, wherever the kernel or the device can tell.
    pub fn unreachable_after(mut self, silence: Duration) -> Self {
        self.silence = Some(silence);
        self
    }

    /// Confines the ports that socket providers listen on, for a firewall's sake, as `TAUTLINE_PORTS`.
    pub fn ports(mut self, ports: RangeInclusive<u16>) -> Self {
        self.ports = Some(ports);
        self
    }

    /// How much of one peer's unreceived messages is held before that peer must wait. Each message
    /// counts as its length plus 256 bytes. The least is 1 MiB. If it is not set it is 8 MiB, and gives
    /// way to the total limit where two peers would otherwise wait for each other.
    pub fn unexpected_limit(mut self, bytes: usize) -> Self {
        self.unexpected_limit = Some(bytes.clamp(2 * FIRST_CREDIT, MAX_LIMIT));
        self
    }

    /// The same for all peers together. The default is 1 GiB, or the limit for one peer if that is
    /// more, and the least is 16 MiB. Allow 512 KiB for each peer that may send ahead of its receives.
    pub fn total_unexpected_limit(mut self, bytes: usize) -> Self {
        self.total_unexpected_limit = Some(bytes.clamp(16 << 20, MAX_LIMIT));
        self
    }

    pub(crate) fn limits(&self) -> Limits {
        let per_peer = self.unexpected_limit.unwrap_or(8 << 20);
        let total = self.total_unexpected_limit.unwrap_or(per_peer.max(1 << 30));
        Limits {
            total,
            per_peer: per_peer.min(total),
            stretches: self.unexpected_limit.is_none(),
        }
    }
}
