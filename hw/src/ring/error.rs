//! What can go wrong with a ring.

/// Why an entry was not pushed. The ring is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PushError {
    /// There is no room until the consumer frees some.
    #[error("the ring is full")]
    Full,
    /// It would not fit even in an empty ring.
    #[error("the entry is longer than the ring")]
    TooLong,
}

/// The other end reported a position that it cannot have reached. The ring is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the other end of the ring reported an impossible position")]
pub struct BadIndex;
