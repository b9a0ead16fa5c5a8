//! The peers that get no reliable connection, because the endpoint has as many as it may.
//!
//! They share the datagram queue pair that takes hellos, under the reliability layer. The engine may
//! have learnt a connection's sizes before it came to that, so a frame can be longer than a packet.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tautline_hw::shared::SourceBuf;
use tautline_transport::{
    Address, Busy, Frame, Loss, PeerId, PeerMap, Reliable, Setup, Sink, Started, Transport,
};

use super::queues::{WORD, thrift};
use super::spec::{SPEC, limits};
use crate::rdma::abi::{IBV_MTU_256, IBV_MTU_4096};
use crate::rdma::{Channel, Nic};
use crate::verbs_ud::VerbsUd;

/// A long frame travels as a stream frame, which gets cut. The word of that has this bit, the frame's
/// kind above the low 32 bits, and the length in those. The frame's own word comes before its payload.
const WRAPPED: u64 = 1 << 63;
/// After this many polls that find nothing, most are skipped, so that idle peers cost next to nothing.
const EAGER_POLLS: u32 = 4096;
const SKIPS: u32 = 127;

#[derive(Debug, Default)]
struct Peer {
    id: u64,
    /// The longest body of a packet, or 0 until that is needed.
    max_body: usize,
    /// What has come of a long frame.
    arriving: Vec<u8>,
}

#[derive(Debug, Default)]
struct Peers {
    by_number: PeerMap<Peer>,
    ids: HashSet<u64>,
}

impl Peers {
    fn add(&mut self, peer: PeerId, address: &Address) {
        let id = address.identity().id;
        self.ids.insert(id);
        self.by_number.insert(peer, Peer::default()).id = id;
    }
}

#[derive(Debug)]
pub(super) struct Overflow {
    pub link: Reliable<VerbsUd>,
    peers: Peers,
    /// Those that the last poll admitted.
    pub newcomers: Vec<PeerId>,
    skips: u32,
    idle_polls: u32,
    head: Vec<u8>,
}

impl Overflow {
    pub fn new(nic: &Arc<Nic>, channel: &Arc<Channel>, setup: &Setup) -> io::Result<Self> {
        let mtu = (IBV_MTU_4096 - thrift().ilog2()).max(IBV_MTU_256);
        let name = (setup.identity, SPEC.wire_id);
        let link = VerbsUd::within((nic, channel), name, limits::DATAGRAM_DEPTH, mtu)?;
        Ok(Self {
            link: Reliable::over(link, setup),
            peers: Peers::default(),
            newcomers: Vec::new(),
            skips: 0,
            idle_polls: EAGER_POLLS,
            head: Vec::new(),
        })
    }

    #[inline(always)]
    pub fn has(&self, peer: PeerId) -> bool {
        self.peers.by_number.get(peer).is_some()
    }

    /// Whether it has the endpoint with this id.
    pub fn knows(&self, id: u64) -> bool {
        self.peers.ids.contains(&id)
    }

    pub fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        self.rouse();
        self.peers.add(peer, address);
        self.link.connect(peer, address, own)
    }

    pub fn disconnect(&mut self, peer: PeerId) {
        if let Some(Peer { id, .. }) = self.peers.by_number.remove(peer) {
            self.peers.ids.remove(&id);
            self.link.disconnect(peer);
        }
    }

    #[cold]
    #[inline(never)]
    pub fn send(&mut self, to: PeerId, frame: Frame<'_>) -> Result<(), Busy> {
        let peer = self.peers.by_number.get_mut(to).ok_or(Busy)?;
        if peer.max_body == 0 {
            peer.max_body = self.link.route(to).max_frame;
        }
        let (len, max_body) = (frame.payload_len(), peer.max_body);
        self.rouse();
        let frame = if frame.kind == Frame::STREAM {
            let word = frame.word & !WRAPPED;
            Frame { word, ..frame }
        } else if len > max_body {
            self.head.clear();
            self.head
                .extend(frame.word.to_le_bytes().iter().chain(frame.head));
            Frame {
                kind: Frame::STREAM,
                word: WRAPPED | u64::from(frame.kind) << 32 | (WORD + len) as u64,
                head: &self.head,
                body: frame.body,
            }
        } else {
            frame
        };
        self.link.try_send(to, frame, false)
    }

    /// Has the next polls look at it.
    pub fn rouse(&mut self) {
        (self.skips, self.idle_polls) = (0, 0);
    }

    /// Counts a poll, and says whether that should look at it.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        let is_due;
        (self.skips, is_due) = self.skips.overflowing_sub(1);
        is_due
    }

    /// Polls, or with `now` ticks. `is_connected` tells the peers that have a connection instead.
    pub fn poll(
        &mut self,
        now: Option<Duration>,
        sink: &mut impl Sink,
        is_connected: impl Fn(PeerId) -> bool,
    ) -> bool {
        let mut sink = Joining {
            sink,
            peers: &mut self.peers,
            newcomers: &mut self.newcomers,
            is_connected,
        };
        let moved = self.link.poll(&mut sink);
        if let Some(now) = now {
            self.link.tick(now, &mut sink);
        }
        let is_busy = moved && self.link.link_mut().hellos.is_empty();
        self.idle_polls = if is_busy {
            0
        } else {
            self.idle_polls.saturating_add(1)
        };
        self.skips = match (self.idle_polls < EAGER_POLLS, self.peers.ids.is_empty()) {
            (true, _) => 0,
            (false, false) => SKIPS,
            (false, true) => u32::MAX,
        };
        moved
    }
}

/// Joins the pieces of long frames.
struct Joining<'a, S, F> {
    sink: &'a mut S,
    peers: &'a mut Peers,
    newcomers: &'a mut Vec<PeerId>,
    is_connected: F,
}

impl<S: Sink, F: Fn(PeerId) -> bool> Sink for Joining<'_, S, F> {
    fn admit(&mut self, address: &Address) -> Option<PeerId> {
        let peer = self
            .sink
            .admit(address)
            .filter(|peer| !(self.is_connected)(*peer))?;
        self.peers.add(peer, address);
        self.newcomers.push(peer);
        Some(peer)
    }

    fn frame(&mut self, from: PeerId, kind: u8, word: u64, payload: SourceBuf<'_>) {
        if kind != Frame::STREAM || word & WRAPPED == 0 {
            return self.sink.frame(from, kind, word, payload);
        }
        let Some(Peer { arriving, .. }) = self.peers.by_number.get_mut(from) else {
            return;
        };
        let (kind, len) = ((word >> 32) as u8, word as u32 as usize);
        if !(WORD..=limits::BUFFER_SIZE).contains(&len) || arriving.len() + payload.len() > len {
            return (self.sink).lost(from, Loss::misbehaved("a frame of a wrong length"));
        }
        payload.append_to(arriving);
        if let Some((word, payload)) = arriving
            .split_first_chunk()
            .filter(|_| arriving.len() == len)
        {
            self.sink
                .frame(from, kind, u64::from_le_bytes(*word), payload.into());
            arriving.clear();
        }
    }

    fn finished(&mut self, token: u64, outcome: Started) {
        self.sink.finished(token, outcome);
    }

    fn lost(&mut self, peer: PeerId, loss: Loss) {
        self.sink.lost(peer, loss);
    }

    fn out_of_resources(&mut self, why: String) {
        self.sink.out_of_resources(why);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each frame as its kind and its bytes, with its word first. `None` is the peer's loss.
    #[derive(Default)]
    struct Record(Vec<Option<(u8, Vec<u8>)>>);

    impl Sink for Record {
        fn admit(&mut self, _: &Address) -> Option<PeerId> {
            None
        }

        fn frame(&mut self, _: PeerId, kind: u8, word: u64, payload: SourceBuf<'_>) {
            let mut bytes = word.to_le_bytes().to_vec();
            payload.append_to(&mut bytes);
            self.0.push(Some((kind, bytes)));
        }

        fn finished(&mut self, _: u64, _: Started) {}

        fn lost(&mut self, _: PeerId, _: Loss) {
            self.0.push(None);
        }

        fn out_of_resources(&mut self, _: String) {}
    }

    #[test]
    fn pieces_make_their_frame_or_end_the_peer() {
        const FROM: PeerId = PeerId(1);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut bytes = vec![0; 2 * limits::BUFFER_SIZE];
        rng.fill(&mut bytes);
        for _ in 0..5000 {
            let (mut record, mut peers) = (Record::default(), Peers::default());
            peers.by_number.insert(FROM, Peer::default());
            let mut sink = Joining {
                sink: &mut record,
                peers: &mut peers,
                newcomers: &mut Vec::new(),
                is_connected: |_| false,
            };
            let near = [WORD, 1000, limits::BUFFER_SIZE][rng.usize(..3)];
            let (kind, len) = (rng.u8(..), rng.usize(near - WORD..near + WORD));
            let stated = [len, len, len.saturating_sub(1), rng.u32(..) as usize][rng.usize(..4)];
            let word = WRAPPED | u64::from(kind) << 32 | stated as u64;
            // No cut falls where the frame is said to end.
            let mut cuts = Vec::from_iter((0..rng.u8(..4)).map(|_| rng.usize(..len.max(2) - 1)));
            cuts.extend([0, len]);
            cuts.sort();
            for cut in cuts.windows(2) {
                sink.frame(FROM, Frame::STREAM, word, bytes[cut[0]..cut[1]].into());
            }
            let is_valid = stated == len && (WORD..=limits::BUFFER_SIZE).contains(&len);
            let expected = is_valid.then(|| (kind, bytes[..len].to_vec()));
            assert!(record.0.first() == Some(&expected), "{len} as {stated}");
        }
    }
}
