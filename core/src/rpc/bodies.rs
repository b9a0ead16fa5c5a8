//! Receiving long bodies, into buffers that come back when their `Bytes` are dropped. Fresh pages would
//! cost more than the transfer.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytes::Bytes;
use tautline_transport::os::coarse_now;
use zerocopy::FromZeros;

use super::outbox::Errand;
use super::wire::Garbage;
use crate::locking::lock;
use crate::{Buffer, Completion, Endpoint, Filter, Peer};

/// How many bytes of idle buffers are kept, and for how long after the last body.
const MAX_SPARE: usize = 128 << 20;
const LINGER: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
struct Spares {
    /// By the logarithm of their length.
    classes: Vec<Vec<Vec<u8>>>,
    bytes: usize,
}

struct Lent {
    buffer: Vec<u8>,
    len: usize,
    home: Weak<Mutex<Spares>>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else {
            return;
        };
        let (mut spares, class) = (lock(&home), self.buffer.len().ilog2() as usize);
        if spares.bytes + self.buffer.len() <= MAX_SPARE {
            spares.bytes += self.buffer.len();
            let classes = spares.classes.len().max(class + 1);
            spares.classes.resize_with(classes, Vec::new);
            spares.classes[class].push(std::mem::take(&mut self.buffer));
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Bodies {
    spares: Arc<Mutex<Spares>>,
    used: Duration,
}

impl Bodies {
    fn buffer(&mut self, len: usize) -> Option<Vec<u8>> {
        let (len, mut spares) = (len.next_power_of_two(), lock(&self.spares));
        self.used = coarse_now();
        let spare = spares
            .classes
            .get_mut(len.ilog2() as usize)
            .and_then(Vec::pop);
        spares.bytes -= spare.as_ref().map_or(0, Vec::len);
        drop(spares);
        spare.or_else(|| u8::new_vec_zeroed(len).ok())
    }

    /// Starts to receive a call's body. One that is not wanted, or finds no memory, is discarded.
    pub fn receive(
        &mut self,
        endpoint: &mut Endpoint,
        from: Peer,
        (line, id): (u32, u32),
        wanted: Option<usize>,
    ) {
        let buffer = wanted
            .and_then(|len| self.buffer(len))
            .map_or(Buffer::Empty, Buffer::Vec);
        let receive = endpoint.post_recv(Filter::tag(id.into()).from_peer(from), buffer);
        endpoint.enqueue(receive, Errand::Body { line, id }.context());
    }

    /// The body, unless it was discarded or its sender has gone.
    pub fn finish(&self, completion: Completion, len: usize) -> Result<Option<Bytes>, Garbage> {
        match (completion.result, completion.buffer) {
            (Ok(message), Buffer::Vec(buffer)) if message.len == len => {
                let home = Arc::downgrade(&self.spares);
                Ok(Some(Bytes::from_owner(Lent { buffer, len, home })))
            }
            (_, Buffer::Empty) | (Err(crate::Error::PeerGone(_)), _) => Ok(None),
            _ => Err(Garbage),
        }
    }

    /// Frees the spare buffers if they have been idle.
    pub fn trim(&self) {
        if coarse_now() > self.used + LINGER {
            *lock(&self.spares) = Spares::default();
        }
    }
}
