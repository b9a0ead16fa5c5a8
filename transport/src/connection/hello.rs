//! The one message of the handshake.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Address;

/// What a [`Hello`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Asks for a connection. Only this step carries the sender's address.
    Request,
    /// Answers a request, or asks whether the connection still stands.
    Accept,
    /// Answers an accept.
    Confirm,
    /// Ends the sender's connection.
    Close,
    /// Turns down a request.
    Reject,
    /// Says that the connection or the endpoint that a hello was for is no more.
    Reset,
}

/// A message that makes, tests or ends a connection.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    pub(super) step: u8,
    pub(super) private: [u8; 23],
    pub(super) from: U64,
    pub(super) to: U64,
    /// The receiver's.
    pub(super) secret: U64,
    pub(super) epoch: U64,
    /// The receiver's epoch, or 0 while that is unknown.
    pub(super) echo: U64,
    pub(super) address: [u8; Address::SIZE],
}

impl Hello {
    /// The length in bytes.
    pub const SIZE: usize = size_of::<Self>();

    /// What it says, unless it is garbage.
    pub fn step(&self) -> Option<Step> {
        use Step::{Accept, Close, Confirm, Reject, Request, Reset};
        [Request, Accept, Confirm, Close, Reject, Reset]
            .get(usize::from(self.step))
            .copied()
    }

    /// The id in the sender's address.
    pub fn sender(&self) -> u64 {
        self.from.get()
    }

    /// The sender's epoch.
    pub fn epoch(&self) -> u64 {
        self.epoch.get()
    }

    /// Adds what the link's two ends have to tell each other, in 23 bytes at most.
    #[must_use]
    pub fn with_private<P: IntoBytes + Immutable>(mut self, private: P) -> Self {
        const { assert!(size_of::<P>() <= 23) };
        self.private[..size_of::<P>()].copy_from_slice(private.as_bytes());
        self
    }

    /// The inverse of [`Hello::with_private`].
    pub fn private<P: FromBytes + IntoBytes>(&self) -> P {
        let mut private = P::new_zeroed();
        private
            .as_mut_bytes()
            .copy_from_slice(&self.private[..size_of::<P>()]);
        private
    }

    /// The answer to a hello that is not wanted, if it needs one. It gives nothing away.
    pub fn denial(&self) -> Option<Self> {
        let step = match self.step()? {
            Step::Request => Step::Reject,
            Step::Accept => Step::Reset,
            _ => return None,
        };
        Some(Self {
            step: step as u8,
            from: self.to,
            to: self.from,
            // A rejection names no epoch, so that one of a late copy cannot end an open connection.
            epoch: if step == Step::Reset {
                self.echo
            } else {
                U64::ZERO
            },
            echo: self.epoch,
            ..Self::new_zeroed()
        })
    }

    /// Makes a rejection say that the caller was right, and one too many.
    #[must_use]
    pub fn at_limit(self) -> Self {
        self.with_private(true as u8)
    }
}

impl std::fmt::Debug for Hello {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Hello({:?} from {:016x})", self.step(), self.from)
    }
}
