//! A subscription through an endpoint, to a publisher that listens.

#![forbid(unsafe_code)]

use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use zerocopy::{FromZeros, IntoBytes};

use super::reader::Taken;
use super::terms::{MAX_SEQUENCE, Terms, tag};
use super::waiting::joining_time;
use crate::{
    Buffer, Completion, Config, End, Endpoint, Error, Filter, Label, Peer, Result, SharedBuffer,
    Ticket,
};

/// A process that has begun to listen may be about to offer the topic.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Remote {
    pub endpoint: Endpoint,
    publisher: Peer,
    /// Where the latest message lies.
    pub buffer: SharedBuffer,
    receive: Option<Ticket>,
    next: u64,
    taken: u64,
    /// The publisher hears of this many messages at a time.
    stride: u64,
    end: Option<End>,
}

impl Remote {
    /// The subscription and its first message, or `None` if the topic's memory is within reach.
    pub fn join(
        name: &str,
        config: &Config,
        server: impl ToSocketAddrs,
        token: Option<&str>,
    ) -> Result<Option<(Self, u64)>> {
        let mut endpoint = config.open()?;
        let publisher = endpoint.dial(server, token)?;
        let is_near = endpoint.route(publisher)?.provider == "shm";
        let (began, mut terms) = (Instant::now(), Terms::new_zeroed());
        endpoint.within(joining_time(config), |endpoint| -> Result<()> {
            loop {
                let request = if is_near { tag::ASK } else { tag::JOIN };
                endpoint.send(publisher, request, name.as_bytes())?;
                let answer = Filter::tag(tag::TERMS).from_peer(publisher);
                endpoint.recv(answer, terms.as_mut_bytes())?;
                if !terms.is_unknown() || began.elapsed() > GRACE.min(joining_time(config) / 2) {
                    return Ok(());
                }
                std::thread::sleep(GRACE / 20);
            }
        })?;
        let (shape, first) = terms.accept(name)?;
        if is_near {
            return Ok(None);
        }
        let remote = Self {
            buffer: endpoint.alloc(shape.max_len)?,
            endpoint,
            publisher,
            receive: None,
            next: first,
            taken: 0,
            stride: shape.depth.div_ceil(4) as u64,
            end: None,
        };
        Ok(Some((remote, first)))
    }

    /// Lets the next message into the buffer.
    fn receive(&mut self) -> Result<Ticket, End> {
        self.end.map_or(Ok(()), Err)?;
        let filter = Filter::ANY_TAG.from_peer(self.publisher);
        let post = || self.endpoint.post_recv(filter, self.buffer.clone());
        Ok(*self.receive.get_or_insert_with(post))
    }

    pub fn try_take(&mut self) -> Result<Option<Taken>, End> {
        let ticket = self.receive()?;
        let completion = self.endpoint.test(ticket);
        completion.map(|it| self.accept(it)).transpose()
    }

    pub fn take(&mut self) -> Result<Taken> {
        let ticket = self.receive().map_err(Error::Ended)?;
        let completion = self.endpoint.wait(ticket)?;
        self.accept(completion).map_err(Error::Ended)
    }

    fn accept(&mut self, completion: Completion) -> Result<Taken, End> {
        self.receive = None;
        let end = match completion.result {
            Ok(message) if (self.next..MAX_SEQUENCE).contains(&message.tag) => {
                (self.next, self.taken) = (message.tag + 1, self.taken + 1);
                if self.taken.is_multiple_of(self.stride) {
                    let label = Label::tag(tag::TAKEN).with_data(self.taken);
                    let send = self
                        .endpoint
                        .post_send(self.publisher, label, Buffer::Empty);
                    self.endpoint.detach(send);
                }
                return Ok(Taken {
                    sequence: message.tag,
                    offset: 0,
                    len: message.len,
                });
            }
            Ok(message) if message.tag == tag::CLOSED => End::Closed,
            Ok(message) if message.tag == tag::EVICTED => End::Evicted,
            Ok(_) | Err(Error::Truncated { .. }) => End::Misbehaved,
            Err(error) => {
                tracing::debug!("a subscription has ended: {error}");
                End::Lost
            }
        };
        self.endpoint.abort(self.publisher);
        Err(*self.end.insert(end))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // Nothing that it has sent is worth waiting for.
        self.endpoint.abort(self.publisher);
    }
}
