//! One side of a case, and the steps that cases share.

use crate::LossKind;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use super::sizes::Sizes;
use crate::{
    Buffer, Completion, Endpoint, Error, Filter, Label, Message, Peer, Route, Ticket, Transport,
    pattern,
};

/// The tag, among notices, of the suite's own messages.
const WORD: u64 = u64::MAX;

/// The order is that of interest: a peer's going is usually the result of something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    Wrong,
    Stalled,
    PeerGone,
}

pub(super) struct Failure(pub Fault, pub String);

pub(super) type Check<T = ()> = Result<T, Failure>;

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self(Fault::Wrong, why)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::TimedOut(_) => stalled("a message or a completion"),
            Error::PeerGone(ref gone) if gone.loss.kind != LossKind::Misbehaved => {
                Self(Fault::PeerGone, error.to_string())
            }
            _ => Self(Fault::Wrong, error.to_string()),
        }
    }
}

pub(super) fn stalled(awaited: &str) -> Failure {
    let why = format!("{awaited} did not come within the timeout");
    Failure(Fault::Stalled, why)
}

/// Fails the case with a formatted message unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($why:tt)+) => {
        if !$condition {
            return Err(format!($($why)+).into());
        }
    };
}
pub(super) use ensure;

pub(super) fn same<V: PartialEq + Debug>(what: &str, found: V, wanted: V) -> Check {
    ensure!(
        found == wanted,
        "{what} is {found:?}, and should be {wanted:?}"
    );
    Ok(())
}

/// Demands an error that `is_right` accepts.
pub(super) fn refused<V: Debug>(
    what: &str,
    result: crate::Result<V>,
    is_right: impl Fn(&Error) -> bool,
) -> Check {
    match result {
        Err(error) if is_right(&error) => Ok(()),
        Err(error @ (Error::TimedOut(_) | Error::PeerGone(_))) => Err(error.into()),
        other => Err(format!("{what} gave {other:?}").into()),
    }
}

/// The message of this length that belongs to a tag.
pub(super) fn payload(tag: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    pattern::fill(&mut bytes, tag);
    bytes
}

pub(super) fn holds(bytes: &[u8], tag: u64) -> Check {
    Ok(pattern::compare(bytes, tag)?)
}

/// Numbers each size, for use as its tag.
pub(super) fn numbered(sizes: &[usize]) -> Vec<(u64, usize)> {
    (1..).zip(sizes.iter().copied()).collect()
}

pub(super) struct Side<T: Transport> {
    pub endpoint: Endpoint<T>,
    pub peer: Peer,
    pub route: Route,
    pub sizes: Sizes,
    /// Whether this is the side that sends or initiates.
    pub active: bool,
    pub timeout: Duration,
    pub quick: bool,
}

impl<T: Transport> Side<T> {
    /// How often to repeat something that a full run does `count` times.
    pub fn times(&self, count: u64) -> u64 {
        if self.quick { count / 5 } else { count }
    }

    pub fn directed(&self, tag: u64) -> Filter {
        Filter::tag(tag).from_peer(self.peer)
    }

    /// Gives a number to the other side, and waits for its number.
    pub fn swap(&mut self, word: u64) -> Check<u64> {
        let label = Label::notice(WORD).with_data(word);
        self.endpoint.send(self.peer, label, &[])?;
        let filter = Filter::notice(WORD).from_peer(self.peer);
        let theirs = self.endpoint.recv(filter, &mut [])?.data;
        Ok(theirs.ok_or("a message lost its immediate data".to_owned())?)
    }

    /// Returns when the other side has come this far, and what it sent before has arrived.
    pub fn meet(&mut self) -> Check {
        same("the number in a message", self.swap(WORD)?, WORD)
    }

    /// Fails if a message has come that nobody sent, or came twice.
    pub fn expect_silence(&mut self) -> Check {
        for filter in [Filter::ANY_TAG, Filter::UNTAGGED] {
            same("a surplus message", self.endpoint.try_probe(filter)?, None)?;
        }
        Ok(())
    }

    /// Calls `poll` until it gives a value.
    pub fn until<V>(
        &mut self,
        awaited: &str,
        mut poll: impl FnMut(&mut Self) -> Check<Option<V>>,
    ) -> Check<V> {
        let start = Instant::now();
        loop {
            match poll(self)? {
                Some(value) => return Ok(value),
                None if start.elapsed() > self.timeout => return Err(stalled(awaited)),
                None => std::thread::sleep(Duration::from_micros(20)),
            }
        }
    }

    pub fn send(&mut self, tag: u64, len: usize) -> Check {
        Ok(self.endpoint.send(self.peer, tag, &payload(tag, len))?)
    }

    pub fn post_send(&mut self, tag: u64, len: usize) -> Ticket {
        self.endpoint.post_send(self.peer, tag, payload(tag, len))
    }

    /// Has all of these messages in flight together.
    pub fn send_all(&mut self, messages: &[(u64, usize)]) -> Check {
        let posts = messages.iter().map(|&(tag, len)| self.post_send(tag, len));
        let tickets = posts.collect();
        self.finish_all(tickets)
    }

    pub fn finish(&mut self, ticket: Ticket) -> Check<(Message, Buffer)> {
        let Completion { result, buffer, .. } = self.endpoint.wait(ticket)?;
        Ok((result?, buffer))
    }

    pub fn finish_all(&mut self, tickets: Vec<Ticket>) -> Check {
        (tickets.into_iter()).try_for_each(|ticket| self.finish(ticket).map(drop))
    }

    /// Receives with room to spare, and demands the peer's message with this tag and length.
    pub fn receive(&mut self, filter: impl Into<Filter>, tag: u64, len: usize) -> Check<Message> {
        let mut buffer = vec![0; len + 8];
        let message = self.endpoint.recv(filter, &mut buffer)?;
        self.verify(message, &buffer, tag, len).map(|()| message)
    }

    /// As [`Side::receive`], for a receive that was posted with a zeroed buffer.
    pub fn collect(&mut self, ticket: Ticket, tag: u64, len: usize) -> Check {
        let (message, buffer) = self.finish(ticket)?;
        self.verify(message, &buffer.into_vec(), tag, len)
    }

    pub fn verify(&self, message: Message, buffer: &[u8], tag: u64, len: usize) -> Check {
        let found = (message.tag, message.len);
        same("a message's tag and length", found, (tag, len))?;
        same("a message's source", message.peer, self.peer)?;
        let (bytes, beyond) = buffer.split_at(len);
        ensure!(
            beyond.iter().all(|&byte| byte == 0),
            "a message of {len} bytes changed the bytes behind it"
        );
        holds(bytes, tag)
    }
}
