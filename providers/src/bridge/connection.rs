//! The bridge's state for one peer.
#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::time::Duration;

use tautline_hw::shared::Payload;
use tautline_libfabric::*;
use tautline_transport::{Busy, Frame, Identity, Loss, LossKind};
use zerocopy::IntoBytes;

use super::beacon::Beacon;
use super::domain::Domain;
use super::mail::{Destination, Mail};
use super::sequence::Sequence;
use super::wire::{Hello, LedgerKey, class};

/// How long a peer may be quiet before it is asked after.
const QUIET: Duration = Duration::from_millis(300);
/// How long the frames of a peer that is gone are waited for, after the last one.
pub(super) const LAST_WORDS: Duration = Duration::from_millis(50);

/// A message with no payload.
pub(super) const EMPTY: Frame<'static> = Frame {
    kind: 0,
    word: 0,
    head: &[],
    body: Payload::EMPTY,
};

pub(super) struct Connection {
    pub identity: Identity,
    /// `None` if the peer was gone before contact was made.
    pub destination: Option<Destination>,
    pub session: u64,
    /// The peer's session and ledger, from its hello.
    pub theirs: Option<(u64, LedgerKey)>,
    /// Ours, until it is sent.
    pub hello: Option<Hello>,
    pub sequence: Sequence,
    /// Whether anything came since the last [`Connection::watch`].
    pub was_heard: bool,
    /// Whether a ping awaits its answer.
    pub is_asking: bool,
    pub ending: Option<Loss>,
    /// Whether the engine knows of the ending.
    pub is_reported: bool,
    quiet_since: Option<Duration>,
    next_ping: Duration,
    ending_since: Option<Duration>,
}

impl Connection {
    pub fn new(identity: Identity, destination: Option<Destination>, hello: Hello) -> Self {
        Self {
            identity,
            destination,
            session: tautline_transport::random() | 1,
            theirs: None,
            hello: Some(hello),
            sequence: Sequence::default(),
            was_heard: false,
            is_asking: false,
            ending: destination.is_none().then(Loss::exited),
            is_reported: false,
            quiet_since: None,
            next_ping: Duration::ZERO,
            ending_since: None,
        }
    }

    /// Sends a message, after the hello if that is still owed.
    #[inline]
    pub fn send(
        &mut self,
        domain: &Domain,
        mail: &mut Mail,
        class: u8,
        frame: Frame<'_>,
    ) -> Result<(), Busy> {
        if self.hello.is_some() {
            self.greet(domain, mail)?;
        }
        self.post(domain, mail, class, frame)
    }

    #[cold]
    pub fn greet(&mut self, domain: &Domain, mail: &mut Mail) -> Result<(), Busy> {
        if let Some(hello) = self.hello {
            let head = hello.as_bytes();
            self.post(domain, mail, class::HELLO, Frame { head, ..EMPTY })?;
            self.hello = None;
        }
        Ok(())
    }

    #[inline]
    fn post(
        &mut self,
        domain: &Domain,
        mail: &mut Mail,
        class: u8,
        frame: Frame<'_>,
    ) -> Result<(), Busy> {
        let to = self.destination.filter(|_| self.ending.is_none());
        let mut header = self.sequence.header(self.session, class);
        (header.kind, header.word) = (frame.kind, frame.word.into());
        match mail.send(domain, to.ok_or(Busy)?, header, frame) {
            Ok(()) if class == class::HELLO => {}
            Ok(()) => self.sequence.did_send(class),
            Err(FI_EAGAIN) => return Err(Busy),
            Err(error) => {
                self.failed(domain, error);
                return Err(Busy);
            }
        }
        Ok(())
    }

    #[cold]
    pub fn failed(&mut self, domain: &Domain, error: c_int) {
        let kind = match error {
            FI_ETIMEDOUT | FI_EHOSTUNREACH | FI_ENETUNREACH | FI_EHOSTDOWN => LossKind::Unreachable,
            FI_ENOMEM => LossKind::Limit,
            _ => LossKind::Exited,
        };
        let cause = domain.library().describe(error);
        let why = format!("libfabric could not send to it: {cause}");
        self.ending.get_or_insert(Loss::new(kind, why));
    }

    /// Asks after a peer that has gone quiet, and returns its loss once that is certain and its
    /// frames have had time to arrive.
    pub fn watch(
        &mut self,
        (domain, mail, beacon): (&Domain, &mut Mail, &Beacon),
        now: Duration,
        silence: Duration,
    ) -> Option<Loss> {
        if std::mem::take(&mut self.was_heard) {
            (self.quiet_since, self.ending_since) = (None, None);
            self.next_ping = now;
        }
        let quiet = now.saturating_sub(*self.quiet_since.get_or_insert(now));
        if self.ending.is_none() && quiet >= QUIET.min(silence / 4) {
            match beacon.sees(self.identity) {
                Some(true) => {}
                Some(false) => self.ending = Some(Loss::exited()),
                None if quiet > silence => self.ending = Some(unreachable(silence)),
                // Backing off bounds what piles up at a peer that does not poll.
                None if now >= self.next_ping => {
                    let _ = self.send(domain, mail, class::PING, EMPTY);
                    self.next_ping = now + QUIET.min(silence / 4).max(quiet / 8);
                }
                None => {}
            }
        }
        self.ending.as_ref()?;
        let waited = now.saturating_sub(*self.ending_since.get_or_insert(now));
        self.ending.clone().filter(|_| waited >= LAST_WORDS)
    }

    /// Discounts time in which this endpoint itself did not poll.
    pub fn excuse(&mut self, absence: Duration) {
        for since in [&mut self.quiet_since, &mut self.ending_since] {
            *since = since.map(|since| since + absence);
        }
    }
}

#[cold]
fn unreachable(silence: Duration) -> Loss {
    let why = format!(
        "it has not answered for {silence:?}; check the network, or raise the endpoint's silence \
         limit if it computes for that long without polling"
    );
    Loss::new(LossKind::Unreachable, why)
}
