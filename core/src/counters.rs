//! An endpoint's figures.

/// What an endpoint has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages handed to a link.
    pub messages_sent: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// Messages that a receive has taken.
    pub messages_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
    /// Messages that arrived before their receive.
    pub unexpected: u64,
    /// Messages that were announced and waited for their receive.
    pub rendezvous: u64,
    /// Puts, gets and atomics that were started.
    pub one_sided: u64,
    /// Times that `try_send` found no room.
    pub retries: u64,
    /// Packets that a lossy link sent again.
    pub retransmits: u64,
    /// Times that a slower way was taken: a peer on the fallback provider, or a direct copy that
    /// the kernel or the device would not make.
    pub fallbacks: u64,
    /// Times that a peer's traffic has moved because its path failed or its connection was reset.
    pub failovers: u64,
    /// Connections and packets that were refused as stray, corrupt or lacking the secret.
    pub rejected: u64,
    /// Times that a blocking call slept.
    pub sleeps: u64,
    /// Arrivals and departures that were forgotten because nobody read the events.
    pub events_dropped: u64,
}

impl Counters {
    #[inline(always)]
    pub(super) fn count_received(&mut self, messages: usize, bytes: usize) {
        self.messages_received += messages as u64;
        self.bytes_received += bytes as u64;
    }
}
