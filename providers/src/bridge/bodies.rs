//! The bodies of long messages as tagged messages between the programs' own buffers.
//!
//! This stands in for RMA where a provider would answer reads in software, which nothing could stop.
//! The receiver posts its buffer and asks. The sender then sends. Where the provider may have
//! copied from a source that had been withdrawn, the receiver also waits to hear that it had not.
//! Both use their side ports, which they can close.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use tautline_abi::libfabric::{FI_EAGAIN, fi_addr_t};
use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::Arrivals;
use tautline_transport::os::coarse_now;
use tautline_transport::{Mr, OneSided, OpenError, RemoteKey, Started};
use zerocopy::IntoBytes;

use super::domain::Domain;
use super::door::{Answer, Callee, Door};
use super::note::{ASK, Note, SENT, VOID};
use super::offer::Offer;
use super::path::Path;
use super::port::{Completion, Post};
use super::side_port::{Pin, SidePort};
use super::transfers::Request;

/// Receives at once, in all and from one peer. They have the first slots, and sends the rest.
const MAX_RECEIVES: usize = 256;
const PEER_RECEIVES: usize = 8;
const MAX_SENDS: usize = 4096;
/// A tag is its receive's slot, with a count above that.
const TAG_BITS: u64 = (1 << 48) - 1;
/// A receive whose sender has not begun by then is left to frames, which a timeout can take back.
const START_TIMEOUT: Duration = Duration::from_millis(400);
/// How long a receive may take once it is void, and once its body has been sent. The sender may have
/// closed its port with part of the body still in it.
const CANCEL_TIMEOUT: Duration = Duration::from_millis(200);
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(5);

struct Receive {
    token: u64,
    path: u64,
    peer: u64,
    tag: u64,
    len: usize,
    _pin: Pin,
    /// Whether all of it came, once the provider is done with it.
    is_whole: Option<bool>,
    verdict: Option<u8>,
    needs_verdict: bool,
    /// When it is cancelled, if there is still no verdict; and when the port is closed, if there is.
    cancel_at: Duration,
    deadline: Option<Duration>,
}

struct Source {
    memory: SourceBuf<'static>,
    key: u64,
    sends: usize,
}

struct Peer {
    path: Path,
    /// How many paths lead there.
    paths: usize,
    /// Whether a body that has arrived whole may still be void.
    needs_verdicts: bool,
}

struct Send {
    ask: Note,
    /// By then the asker has given up, if the provider has not taken it.
    start_by: Duration,
    /// Once the provider has it.
    posted: Option<(fi_addr_t, Pin)>,
}

/// Fields drop in the order that libfabric needs.
pub(super) struct Bodies {
    pub side: SidePort,
    receives: Slab<Receive>,
    sends: Slab<Send>,
    sources: Slab<Source>,
    /// The sends that the provider has yet to take.
    waiting: VecDeque<usize>,
    /// By id.
    peers: HashMap<u64, Peer>,
    /// The requests whose bodies have been sent since the last tick to peers that need no verdict.
    sent: Vec<Note>,
    /// Notes to send, each with its peer's id.
    notes: Vec<(u64, Note)>,
    completions: Vec<Completion>,
    /// The paths and tokens of receives that are over, until they are reported.
    ended: Vec<(u64, u64, Started)>,
    tags: u64,
}

impl Bodies {
    /// # Safety
    ///
    /// As [`SidePort::new`].
    pub unsafe fn new(offer: Offer) -> Result<Self, OpenError> {
        Ok(Self {
            receives: Slab::new(),
            sends: Slab::new(),
            // SAFETY: the caller's promise.
            side: unsafe { SidePort::new(offer, MAX_RECEIVES + MAX_SENDS, 0) }?,
            sources: Slab::new(),
            waiting: VecDeque::new(),
            peers: HashMap::default(),
            sent: Vec::new(),
            notes: Vec::new(),
            completions: Vec::new(),
            ended: Vec::new(),
            tags: tautline_transport::random(),
        })
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.receives.len() + self.sends.len() + self.notes.len() + self.ended.len() > 0
    }

    pub fn meet(&mut self, path: &Path, needs_verdicts: bool) {
        let new = || Peer {
            path: path.clone(),
            paths: 0,
            needs_verdicts,
        };
        self.peers.entry(path.identity.id).or_insert_with(new).paths += 1;
    }

    fn needs_verdicts(&self, peer: u64) -> bool {
        self.peers.get(&peer).is_none_or(|peer| peer.needs_verdicts)
    }

    /// Ends a path's receives without reporting them.
    pub fn forget(&mut self, path: &Path) {
        if self
            .receives
            .iter()
            .any(|(_, receive)| receive.path == path.number)
        {
            self.close();
        }
        self.ended.retain(|(number, ..)| *number != path.number);
        if let Some(Peer { paths, .. }) = self.peers.get_mut(&path.identity.id) {
            *paths -= 1;
            if *paths == 0 {
                self.peers.remove(&path.identity.id);
            }
        }
    }

    /// # Safety
    ///
    /// The memory must stay valid until [`withdraw`](Self::withdraw) or the drop.
    pub unsafe fn offer(&mut self, domain: &Domain, memory: SourceBuf<'_>) -> Option<Mr> {
        self.side.open(domain)?.pin(domain, memory)?;
        self.tags = self.tags.wrapping_add(1);
        let handle = self.sources.insert(Source {
            // SAFETY: the caller's promise.
            memory: unsafe { SourceBuf::from_raw(memory.as_ptr(), memory.len()) },
            key: self.tags,
            sends: 0,
        });
        let remote = RemoteKey {
            index: handle as u32,
            key: self.tags,
            ..RemoteKey::default()
        };
        Some(Mr {
            link: 0,
            handle,
            remote,
        })
    }

    pub fn withdraw(&mut self, mr: &Mr, is_idle: bool) {
        let is_in_use = |this: &Self| this.sources.get(mr.handle).is_some_and(|it| it.sends > 0);
        // The receiver has it all, so the provider is about to say so too.
        if is_idle && is_in_use(self) {
            let deadline = coarse_now() + CANCEL_TIMEOUT;
            while is_in_use(self) && coarse_now() < deadline {
                self.take_completions();
            }
        }
        if is_in_use(self) {
            self.close();
        }
        self.sources.try_remove(mr.handle);
    }

    /// # Safety
    ///
    /// The memory must stay valid until the receive is reported, [`forget`](Self::forget) is called
    /// for its path, or this drops.
    pub unsafe fn start(&mut self, domain: &Domain, path: &Path, request: Request) -> Started {
        let Request {
            remote,
            offset,
            operation: OneSided::Get(into),
            token,
        } = request
        else {
            return Started::Unsupported;
        };
        let same_path = self
            .receives
            .iter()
            .filter(|(_, other)| other.path == path.number);
        if self.receives.len() == MAX_RECEIVES || same_path.count() == PEER_RECEIVES {
            return Started::Busy;
        }
        let slot = self.receives.vacant_key();
        self.tags = self.tags.wrapping_add(1);
        let tag = (self.tags.wrapping_mul(MAX_RECEIVES as u64) | slot as u64) & TAG_BITS;
        let context = self.side.context(slot);
        let Some(opened) = self.side.open(domain) else {
            return Started::Unsupported;
        };
        let mut ask = Note {
            kind: ASK,
            tag: tag.into(),
            source: u64::from(remote.index).into(),
            key: remote.key.into(),
            offset: offset.into(),
            len: (into.len() as u64).into(),
            serial: opened.serial.into(),
            ..Note::default()
        };
        let name = ask.name.as_mut_bytes().get_mut(..opened.name.len());
        let Some((name, pin)) = name.zip(opened.pin(domain, into.as_source())) else {
            return Started::Unsupported;
        };
        name.copy_from_slice(&opened.name);
        let post = Post {
            bytes: into,
            descriptor: pin.descriptor(),
            context,
        };
        // SAFETY: the caller's promise, since a receive ends only with its completion or the port.
        match unsafe { opened.port.receive_tagged(post, tag) } {
            Ok(()) => {}
            Err(FI_EAGAIN) => return Started::Busy,
            Err(_) => return Started::Unsupported,
        }
        self.receives.insert(Receive {
            token,
            path: path.number,
            peer: path.identity.id,
            tag,
            len: into.len(),
            _pin: pin,
            is_whole: None,
            verdict: None,
            needs_verdict: self.needs_verdicts(path.identity.id),
            cancel_at: coarse_now() + START_TIMEOUT,
            deadline: None,
        });
        self.notes.push((path.identity.id, ask));
        Started::Pending
    }

    /// Takes a peer's note. False if it is no peer's, or one too many.
    pub fn hear(&mut self, note: Note) -> bool {
        let (from, tag) = (note.from.get(), note.tag.get());
        if !self.peers.contains_key(&from) || self.notes.len() > 16 * MAX_SENDS {
            return false;
        }
        let slot = tag as usize % MAX_RECEIVES;
        let receive = self.receives.get_mut(slot);
        match (
            note.kind,
            receive.filter(|it| (it.peer, it.tag, it.verdict) == (from, tag, None)),
        ) {
            (ASK, _) if self.sends.len() == MAX_SENDS => self.answer(&note, VOID),
            (ASK, _) => {
                let send = Send {
                    ask: note,
                    start_by: coarse_now() + START_TIMEOUT,
                    posted: None,
                };
                self.waiting.push_back(self.sends.insert(send));
            }
            (verdict @ (SENT | VOID), Some(receive)) => {
                receive.verdict = Some(verdict);
                let context = self.side.context(slot);
                if let (VOID, None, Some(opened)) =
                    (verdict, receive.is_whole, &mut self.side.opened)
                {
                    opened.port.cancel(context);
                }
                self.settle(slot);
            }
            (kind, _) => return matches!(kind, SENT | VOID),
        }
        true
    }

    fn answer(&mut self, ask: &Note, kind: u8) {
        let note = Note {
            kind,
            tag: ask.tag,
            ..Note::default()
        };
        self.notes.push((ask.from.get(), note));
    }

    /// Ends a receive, if both the provider and the sender have had their say.
    fn settle(&mut self, slot: usize) {
        let receive = &self.receives[slot];
        let outcome = match (receive.is_whole, receive.verdict) {
            (Some(true), _) if !receive.needs_verdict => Started::Done(0),
            (Some(true), Some(SENT)) => Started::Done(0),
            (Some(_), Some(_)) | (Some(false), None) => Started::Refused,
            _ => return,
        };
        let receive = self.receives.remove(slot);
        self.ended.push((receive.path, receive.token, outcome));
    }

    /// Gives a send to the provider, or says why not. False if it must be tried again.
    fn post(&mut self, domain: &Domain, door: &mut Door, index: usize) -> bool {
        let (ask, context) = (
            self.sends[index].ask,
            self.side.context(MAX_RECEIVES + index),
        );
        let mut attempt = || {
            let source = self.sources.get_mut(ask.source.get() as usize);
            let source = source.filter(|source| source.key == ask.key.get())?;
            let bytes = source
                .memory
                .range(ask.offset.get() as usize, ask.len.get() as usize)?;
            let (opened, Peer { path, .. }) =
                (self.side.opened.as_mut()?, self.peers.get(&ask.from.get())?);
            let (name, serial) = (ask.name.as_bytes(), ask.serial.get());
            let to = match opened.known(name, serial) {
                Some(known) => known,
                None => match door.knock(Callee {
                    identity: path.identity,
                    place: path.door,
                    serial,
                }) {
                    Answer::NotYet => return Some(Err(FI_EAGAIN)),
                    Answer::Gone => return None,
                    Answer::Enter => opened.enter(name, serial, |address| {
                        let mut posted = self.sends.iter().filter_map(|(_, it)| it.posted.as_ref());
                        posted.all(|(to, _)| *to != address)
                    })?,
                },
            };
            let pin = opened.pin(domain, bytes)?;
            let post = Post {
                bytes,
                descriptor: pin.descriptor(),
                context,
            };
            // SAFETY: the port is closed if the source is withdrawn before the completion.
            let posted = unsafe { opened.port.send_tagged(post, to, ask.tag.get() & TAG_BITS) };
            source.sends += usize::from(posted.is_ok());
            Some(posted.map(|()| (to, pin)))
        };
        match attempt() {
            Some(Ok(posted)) => self.sends[index].posted = Some(posted),
            Some(Err(FI_EAGAIN)) if coarse_now() < self.sends[index].start_by => return false,
            _ => {
                self.sends.remove(index);
                self.answer(&ask, VOID);
            }
        }
        true
    }

    pub fn poll<P>(
        &mut self,
        domain: &Domain,
        door: &mut Door,
        sink: &mut impl Arrivals<P>,
    ) -> bool {
        for _ in 0..self.waiting.len() {
            if let Some(index) = self.waiting.pop_front()
                && !self.post(domain, door, index)
            {
                self.waiting.push_back(index);
            }
        }
        let moved = self.take_completions() || !self.ended.is_empty();
        for (_, token, outcome) in self.ended.drain(..) {
            sink.finished(token, outcome);
        }
        moved
    }

    fn take_completions(&mut self) -> bool {
        self.side.poll(&mut self.completions);
        let moved = !self.completions.is_empty();
        while let Some(Completion {
            context: slot,
            outcome,
        }) = self.completions.pop()
        {
            let index = slot.wrapping_sub(MAX_RECEIVES);
            if let Some(receive) = self.receives.get_mut(slot) {
                receive.is_whole = Some(outcome == Ok(receive.len));
                self.settle(slot);
            } else if self
                .sends
                .get(index)
                .is_some_and(|send| send.posted.is_some())
            {
                let Send { ask, .. } = self.sends.remove(index);
                self.sources[ask.source.get() as usize].sends -= 1;
                match outcome {
                    Err(_) => self.answer(&ask, VOID),
                    Ok(_) if self.needs_verdicts(ask.from.get()) => self.answer(&ask, SENT),
                    Ok(_) => self.sent.push(ask),
                }
            }
        }
        moved
    }

    /// Gives each note to `send`, which says whether it took it.
    pub fn send_notes(&mut self, mut send: impl FnMut(&Path, Note) -> bool) {
        let peers = &self.peers;
        self.notes
            .retain(|(to, note)| peers.get(to).is_some_and(|peer| !send(&peer.path, *note)));
    }

    pub fn tick(&mut self, domain: &Domain, now: Duration) {
        // A receiver that has not ended its message may never get the rest, and needs a deadline.
        while let Some(ask) = self.sent.pop() {
            let source = self.sources.get(ask.source.get() as usize);
            if source.is_some_and(|source| source.key == ask.key.get()) {
                self.answer(&ask, SENT);
            }
        }
        let is_due = |it: &Receive| it.verdict.is_none() && now >= it.cancel_at;
        while let Some((slot, receive)) = self.receives.iter_mut().find(|(_, it)| is_due(it)) {
            // Cancelling leaves one that has matched alone, so it is looked at again.
            receive.cancel_at = now + START_TIMEOUT;
            if receive.is_whole.is_some() {
                receive.verdict = Some(VOID);
                self.settle(slot);
            } else if let Some(opened) = &self.side.opened {
                opened.port.cancel(self.side.context(slot));
            }
        }
        let is_late = |receive: &mut Receive| {
            let timeout = match receive.verdict {
                None => return false,
                Some(VOID) => CANCEL_TIMEOUT,
                Some(_) => ARRIVAL_TIMEOUT,
            };
            now > *receive.deadline.get_or_insert(now + timeout)
        };
        if self
            .receives
            .iter_mut()
            .any(|(_, receive)| is_late(receive))
        {
            self.close();
        }
        self.side.tick(domain, now, !self.is_busy());
    }

    /// Stops the provider, and leaves every transfer to frames.
    #[cold]
    fn close(&mut self) {
        self.side.close();
        let stopped = self.receives.drain();
        self.ended
            .extend(stopped.map(|it| (it.path, it.token, Started::Unsupported)));
        self.notes.retain(|(_, note)| note.kind != ASK);
        while let Some(ask) = self.sent.pop() {
            self.answer(&ask, SENT);
        }
        for (_, send) in std::mem::take(&mut self.sends) {
            self.answer(&send.ask, VOID);
        }
        self.waiting.clear();
        self.sources
            .iter_mut()
            .for_each(|(_, source)| source.sends = 0);
    }
}
