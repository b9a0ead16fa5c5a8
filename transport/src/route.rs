//! What a link says of the way to a peer, and of its own work.

use crate::{Frame, Spec};

/// What carries the traffic to one peer, and the sizes that suit it.
#[derive(Clone, Debug)]
pub struct Route {
    /// The provider.
    pub spec: &'static Spec,
    /// The kernel's name for the device.
    pub device: String,
    /// How the provider works on this route, where it has a choice; otherwise empty.
    pub mode: &'static str,
    /// The longest payload of a frame that is not a stream frame.
    pub max_frame: usize,
    /// The longest payload of a stream frame.
    pub max_stream_frame: usize,
    /// The longest message worth sending before the receiver has asked for it.
    pub max_eager: usize,
    /// The longest single one-sided copy.
    pub max_copy: usize,
    /// Whether a peer that was stopped in the middle of a direct write may finish it after the MR has
    /// gone.
    pub has_late_writes: bool,
    /// Whether the link may be given the addresses of [GPU regions](crate::memory::Backing::Device),
    /// to register and for one-sided operations. It then never touches them with the processor.
    pub reaches_gpu: bool,
}

impl Route {
    /// A route whose sizes are the spec's limits of the same names. One that the spec lacks is the
    /// least that works.
    pub fn new(spec: &'static Spec, device: impl Into<String>) -> Self {
        let max_frame = spec.limit("max_frame").unwrap_or(Frame::MIN_CAPACITY);
        Self {
            spec,
            device: device.into(),
            mode: "",
            max_frame,
            max_stream_frame: spec.limit("max_stream_frame").unwrap_or(max_frame),
            max_eager: spec.limit("max_eager").unwrap_or(0),
            max_copy: spec.limit("max_copy").unwrap_or(0),
            has_late_writes: false,
            reaches_gpu: false,
        }
    }
}

/// Why a peer's route has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// A better path has answered, or the first to answer was not the first tried.
    Settled,
    /// The path in use has failed, as the text says.
    Failover(String),
    /// The path that had failed works again.
    Recovery,
}

/// Counts of what a link did beside carrying frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkCounters {
    /// Packets sent again.
    pub retransmits: u64,
    /// Connections and packets refused as stray, corrupt, replayed or lacking the secret.
    pub rejected: u64,
    /// Times that a slower way was taken than the one preferred.
    pub fallbacks: u64,
}

impl std::ops::Add for LinkCounters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            retransmits: self.retransmits + other.retransmits,
            rejected: self.rejected + other.rejected,
            fallbacks: self.fallbacks + other.fallbacks,
        }
    }
}
