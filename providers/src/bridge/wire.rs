//! What bridges say to each other, one libfabric message at a time.

use tautline_transport::Address;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The values of [`Header::class`].
pub(super) mod class {
    /// Opens the sender's half of a connection; the payload is a [`super::Hello`].
    pub const HELLO: u8 = 1;
    /// One of the engine's frames. No other class uses up a sequence number.
    pub const FRAME: u8 = 2;
    /// Only the acknowledgement.
    pub const ACK: u8 = 3;
    /// Asks for an acknowledgement.
    pub const PING: u8 = 4;
    /// Ends the connection, after the frames before it.
    pub const BYE: u8 = 5;
    /// Turns down the hello that opened the session in `word`.
    pub const REFUSED: u8 = 6;
}

/// Starts every message. libfabric promises no order of completions, and knows the source only of
/// peers that it has been told about, so both are carried here.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    /// Random, and chosen by the sender for this connection.
    pub session: U64,
    pub word: U64,
    /// How many frames the sender sent before this message.
    pub sequence: U16,
    /// How many frames the sender has received.
    pub received: U16,
    pub class: u8,
    pub kind: u8,
    pub unused: [u8; 2],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    /// The receiver's.
    pub secret: U64,
    /// The session that this one answers, or 0.
    pub answers: U64,
    pub ledger: LedgerKey,
    /// The sender's.
    pub address: [u8; Address::SIZE],
}

/// Where a peer reads which of the sender's regions are open.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct LedgerKey {
    pub base: U64,
    pub key: U64,
}
