//! Packing records for one peer, and knowing the endpoint's operations apart.

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::wire::{Head, MAX_PARCEL, PARCEL, is_apart};
use crate::{Buffer, Completion, Endpoint, Filter, Peer};

/// What an operation was posted for. It is the context of its event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Errand {
    Parcel,
    Send { line: u32 },
    Body { line: u32, id: u32 },
}

impl Errand {
    /// A line's number is below this.
    pub const LINES: u32 = 1 << 30;

    pub fn context(self) -> u64 {
        match self {
            Self::Parcel => 0,
            Self::Send { line } => 1 << 62 | u64::from(line) << 32,
            Self::Body { line, id } => 2 << 62 | u64::from(line) << 32 | u64::from(id),
        }
    }

    pub fn of(context: u64) -> Self {
        let (line, id) = ((context >> 32) as u32 % Self::LINES, context as u32);
        match context >> 62 {
            0 => Self::Parcel,
            1 => Self::Send { line },
            _ => Self::Body { line, id },
        }
    }
}

/// Posts the receive for the next parcel.
pub(super) fn await_parcel(endpoint: &mut Endpoint, from: Option<Peer>, mut into: Vec<u8>) {
    into.resize(MAX_PARCEL, 0);
    let any = Filter::tag(PARCEL);
    let receive = endpoint.post_recv(from.map_or(any, |peer| any.from_peer(peer)), into);
    endpoint.enqueue(receive, Errand::Parcel.context());
}

#[derive(Debug)]
pub(super) struct Outbox {
    pub peer: Peer,
    line: u32,
    parcel: Vec<u8>,
    spare: Vec<u8>,
    /// They follow the parcel that announces them.
    bodies: Vec<(u32, Bytes)>,
    /// Sends that have not ended.
    pub unsent: usize,
    /// The bytes of the long bodies since this was last reset.
    pub pushed: usize,
}

impl Outbox {
    pub fn new(peer: Peer, line: u32) -> Self {
        let (parcel, spare, bodies) = Default::default();
        Self {
            peer,
            line,
            parcel,
            spare,
            bodies,
            unsent: 0,
            pushed: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.parcel.is_empty()
    }

    pub fn push(&mut self, endpoint: &mut Endpoint, head: Head, body: Bytes) {
        let inline = if is_apart(body.len()) { &[][..] } else { &body };
        if self.parcel.len() + size_of::<Head>() + inline.len() > MAX_PARCEL {
            self.flush(endpoint);
        }
        self.parcel.extend_from_slice(head.as_bytes());
        self.parcel.extend_from_slice(inline);
        if is_apart(body.len()) {
            self.pushed += body.len();
            self.bodies.push((head.id.get(), body));
        }
    }

    pub fn flush(&mut self, endpoint: &mut Endpoint) {
        if self.is_empty() {
            return;
        }
        let parcel = std::mem::replace(&mut self.parcel, std::mem::take(&mut self.spare));
        let bodies = self
            .bodies
            .drain(..)
            .map(|(id, body)| (id.into(), body.into()));
        for (tag, buffer) in [(PARCEL, Buffer::Vec(parcel))].into_iter().chain(bodies) {
            let send = endpoint.post_send(self.peer, tag, buffer);
            endpoint.enqueue(send, Errand::Send { line: self.line }.context());
            self.unsent += 1;
        }
    }

    pub fn sent(&mut self, completion: Completion) {
        self.unsent -= 1;
        if let Buffer::Vec(mut parcel) = completion.buffer {
            parcel.clear();
            self.spare = parcel;
        }
    }
}
