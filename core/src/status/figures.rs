//! The figures, in the layout that they are published in.

use std::fmt;
use std::time::Duration;

use tautline_transport::os::fine_now;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// An endpoint and its peers, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The endpoint itself.
    pub endpoint: Summary,
    /// Those that it is connected to, but for itself.
    pub peers: Vec<PeerStatus>,
}

/// An endpoint as a whole.
#[derive(Clone, Copy, Debug, Default, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Summary {
    /// The public id in its address.
    pub id: u64,
    /// Where it runs.
    pub process: Process,
    /// Receives that wait for a message from any peer.
    pub receives_from_any: u64,
    /// As in [`Counters`](crate::Counters), over all peers that there have been.
    pub retransmits: u64,
    /// The same.
    pub rejected: u64,
    pub(crate) oldest: Waiting,
    pub(crate) taken_at: u64,
    /// How long a running endpoint of this size may take to publish again, in nanoseconds.
    pub(crate) longest_gap: u64,
}

/// The traffic with one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PeerStatus {
    /// The public id in its address.
    pub id: u64,
    /// Where it runs, as it said on contact.
    pub process: Process,
    /// As in [`Route`](crate::Route).
    pub provider: Name,
    /// The same.
    pub device: Name,
    /// Messages to it, and this endpoint's puts and atomics.
    pub sent: Flow,
    /// Messages from it that a receive has taken, and this endpoint's gets.
    pub received: Flow,
    /// Sends that have not ended.
    pub sends: u64,
    /// Receives that name this peer or have matched its message, and have not ended.
    pub receives: u64,
    /// Puts, gets and atomics that have not ended.
    pub one_sided: u64,
    /// Its messages that wait here for a receive.
    pub unexpected: u64,
    /// The bytes that may still be sent to it before it has posted receives.
    pub credit: u64,
    /// Times that `try_send` found no room.
    pub retries: u64,
    /// Times that a slower way was taken: the fallback provider, or frames for a direct copy.
    pub fallbacks: u64,
    pub(crate) oldest: Waiting,
}

/// Traffic in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[non_exhaustive]
pub struct Flow {
    /// Since the connection began.
    pub messages: u64,
    /// The same.
    pub bytes: u64,
    /// Since the figures before these.
    pub messages_per_s: f64,
    /// The same.
    pub bytes_per_s: f64,
}

/// The operation that has been pending for longest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Waiting {
    /// Its kind.
    pub operation: Operation,
    /// What has to happen next.
    pub waits_for: WaitsFor,
    /// The tag of a send or a receive, and otherwise zero.
    pub tag: u64,
    /// The length of its message, or of its buffer while there is none.
    pub len: u64,
    /// Zero if there is no such operation.
    pub(crate) id: u64,
    pub(crate) first_seen_at: u64,
}

/// A kind of operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Operation {
    #[default]
    Send,
    Receive,
    Put,
    Get,
    Atomic,
}

/// What an operation waits for. `Display` gives the words that follow "waits for".
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, thiserror::Error,
)]
#[repr(u32)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum WaitsFor {
    #[default]
    #[error("a matching message")]
    Message,
    #[error("the peer to post a matching receive")]
    Receive,
    #[error("credit; the peer is not receiving what it holds")]
    Credit,
    #[error("room on the link")]
    Room,
    #[error("the rest of its bytes")]
    Bytes,
    #[error("the peer's answer")]
    Answer,
    #[error("the device")]
    Device,
}

/// A process of some job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Process {
    /// Its host's name, which is empty if it is not known.
    pub host: Name,
    /// Each is zero if it is not known, so the rank is one too high.
    pid: u32,
    rank: u32,
}

/// A short text, perhaps from another process. `Display` leaves no control character in it.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Name([u8; 64]);

/// The clock that all processes of a host share, in nanoseconds.
pub(crate) fn now() -> u64 {
    fine_now().as_nanos() as u64
}

fn since(moment: u64) -> Duration {
    Duration::from_nanos(now().saturating_sub(moment))
}

impl Summary {
    /// Whether newer figures are long overdue, so that these say nothing of the present.
    pub fn is_stale(&self) -> bool {
        self.age() / 3 > Duration::from_nanos(self.longest_gap)
    }

    /// How long ago the figures were taken.
    pub fn age(&self) -> Duration {
        since(self.taken_at)
    }

    /// The oldest of the receives from any peer.
    pub fn oldest(&self) -> Option<Waiting> {
        (self.oldest.id != 0).then_some(self.oldest)
    }
}

impl PeerStatus {
    /// The oldest pending operation with this peer.
    pub fn oldest(&self) -> Option<Waiting> {
        (self.oldest.id != 0).then_some(self.oldest)
    }
}

impl Waiting {
    /// How long it has been known to be the oldest, which is at most as long as it has waited.
    pub fn time(&self) -> Duration {
        since(self.first_seen_at)
    }
}

impl Process {
    /// Its id, in its own namespace.
    pub fn pid(&self) -> Option<u32> {
        (self.pid != 0).then_some(self.pid)
    }

    /// The rank that a launcher gave it.
    pub fn rank(&self) -> Option<u32> {
        self.rank.checked_sub(1)
    }

    /// As the word and the bytes of a frame.
    pub(crate) fn to_wire(self) -> (u64, Name) {
        (u64::from(self.pid) << 32 | u64::from(self.rank), self.host)
    }

    pub(crate) fn from_wire(word: u64, host: Name) -> Self {
        let (pid, rank) = ((word >> 32) as u32, word as u32);
        Self { host, pid, rank }
    }

    pub(crate) fn own() -> Self {
        // A launcher that runs inside a Slurm job comes before Slurm.
        const RANKS: [&str; 5] = [
            "TAUTLINE_RANK",
            "OMPI_COMM_WORLD_RANK",
            "PMI_RANK",
            "PMIX_RANK",
            "SLURM_PROCID",
        ];
        let number = |name| std::env::var(name).ok()?.trim().parse::<u32>().ok();
        Self {
            host: Name::new(rustix::system::uname().nodename().to_bytes()),
            pid: std::process::id(),
            rank: RANKS
                .into_iter()
                .find_map(number)
                .map_or(0, |rank| rank.wrapping_add(1)),
        }
    }
}

impl Name {
    pub(crate) fn new(text: impl AsRef<[u8]>) -> Self {
        let (mut name, text) = (Self::default(), text.as_ref());
        let len = text.len().min(name.0.len());
        name.0[..len].copy_from_slice(&text[..len]);
        name
    }

    /// Whether there is no text.
    pub fn is_empty(&self) -> bool {
        self.0[0] == 0
    }
}

impl Default for Name {
    fn default() -> Self {
        Self([0; 64])
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.0.split(|byte| *byte == 0).next().unwrap_or_default();
        write!(f, "{}", String::from_utf8_lossy(text).escape_debug())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}
