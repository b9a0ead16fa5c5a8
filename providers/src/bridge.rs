//! Every fabric that the site's libfabric reaches.
//!
//! One module serves each spec whose `library` is libfabric. The spec's name is libfabric's name
//! for the provider, and its limits `max_frame`, `max_eager` and `max_copy` (0 for no RMA) size the
//! link. Frames travel as plain RDM messages, which every provider has.

mod beacon;
mod connection;
mod domain;
mod headroom;
mod ledger;
mod library;
mod mail;
mod offer;
mod opening;
mod peers;
mod port;
mod reader;
mod sequence;
mod signals;
mod wire;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use tautline_hw::shared::Landing;
use tautline_transport::{
    Access, Address, Arm, Busy, Caps, Exposure, Frame, LinkCounters, Loss, OneSided, PeerId,
    Remote, Route, Setup, Sink, Spec, Started, Transport,
};

use self::connection::{EMPTY, LAST_WORDS};
use self::domain::Domain;
use self::ledger::Ledger;
use self::mail::{Mail, Outcome};
use self::peers::Peers;
use self::port::Completion;
use self::reader::{Reader, Request};
use self::wire::class;

/// A sleep always ends by itself, since several providers make progress only when polled, whatever
/// their descriptor says. Naps grow from the first length to the second while nothing happens.
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(10)];
/// How long dropping the bridge waits for its goodbyes to leave.
const LINGER: Duration = Duration::from_millis(250);

/// Whether this module serves a spec.
pub const fn serves(spec: &Spec) -> bool {
    matches!(spec.select.feature, Some(feature) if matches!(feature.as_bytes(), b"ofi"))
}

fn is_over_ip(spec: &Spec) -> bool {
    spec.select.fabrics.iter().any(|fabric| fabric.is_netdev())
}

/// A bridged provider. Fields drop in the order that libfabric needs.
pub struct Bridge {
    rma: Option<(Reader, Ledger)>,
    mail: Mail,
    domain: Domain,
    peers: Peers,
    completions: Vec<Completion>,
    route: Route,
    name: Vec<u8>,
    is_unflushed: bool,
    nap: Duration,
    last_watch: Option<Duration>,
}

impl std::fmt::Debug for Bridge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Bridge").field(&self.route).finish()
    }
}

// SAFETY: under FI_THREAD_DOMAIN any one thread at a time may use a domain's objects, and the
// bridge shares its domain with nothing.
unsafe impl Send for Bridge {}

impl Bridge {
    fn is_reading(&self) -> bool {
        (self.rma.as_ref()).is_some_and(|(reader, _)| reader.is_busy())
    }

    fn watch(&mut self, now: Duration, sink: &mut impl Sink) {
        let absence = now.saturating_sub(self.last_watch.unwrap_or(now) + 2 * LAST_WORDS);
        self.last_watch = Some(now);
        let peers = &mut self.peers;
        let mut losses = Vec::new();
        for (peer, connection) in peers.connections.iter_mut() {
            connection.excuse(absence);
            let link = (&self.domain, &mut self.mail, &peers.beacon);
            let loss = connection.watch(link, now, peers.setup.silence);
            losses.extend(loss.map(|loss| (peer, loss)));
            if connection.sequence.owes_ack() {
                let _ = connection.send(&self.domain, &mut self.mail, class::ACK, EMPTY);
            }
        }
        for (peer, loss) in losses {
            peers.end(peer, loss, sink);
        }
        peers.tidy(&mut self.mail, now);
        self.mail.tidy(now);
        if let Some((reader, _)) = &mut self.rma {
            reader.tick(now, sink);
        }
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        let connected: Vec<_> = self
            .peers
            .connections
            .iter_mut()
            .map(|(peer, _)| peer)
            .collect();
        connected.into_iter().for_each(|peer| self.disconnect(peer));
        let deadline = Instant::now() + LINGER;
        while self.peers.has_news() && Instant::now() < deadline {
            self.mail.poll(&mut self.completions);
            for completion in self.completions.drain(..) {
                if let Outcome::Received { buffer, .. } = self.mail.settle(completion) {
                    self.mail.recycle(buffer);
                }
            }
            self.peers.pay(&self.domain, &mut self.mail);
            std::thread::yield_now();
        }
    }
}

// SAFETY: frames are copied to and from the bridge's own buffers. A read's memory is given up only
// after its completion or after closing its endpoint. Exposed memory is never writable, and a
// reader checks the ledger afterwards.
unsafe impl Transport for Bridge {
    fn reaches(&self, address: &Address) -> bool {
        let Setup { spec, identity, .. } = &self.peers.setup;
        let is_near = address.identity().host == identity.host;
        address.locator(spec.wire_id).is_some()
            && (is_near || spec.caps.contains(Caps::REMOTE_COMM))
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        self.peers.own = *own;
        self.peers.open(&mut self.mail, peer, address)?;
        self.peers.pay(&self.domain, &mut self.mail);
        Ok(())
    }

    fn disconnect(&mut self, peer: PeerId) {
        if let Some((reader, _)) = &mut self.rma {
            reader.forget(peer);
        }
        self.peers.close(&mut self.mail, peer);
        self.peers.pay(&self.domain, &mut self.mail);
    }

    fn route(&self, _peer: PeerId) -> Route {
        self.route.clone()
    }

    #[inline]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        let connection = self.peers.connections.get_mut(to);
        let connection = connection.filter(|connection| connection.sequence.has_room());
        (connection.ok_or(Busy)?).send(&self.domain, &mut self.mail, class::FRAME, frame)?;
        (self.nap, self.is_unflushed) = (NAPS[0], true);
        if !more {
            self.flush();
        }
        Ok(())
    }

    /// Some providers only queue a send until they are next polled.
    #[inline]
    fn flush(&mut self) {
        if std::mem::take(&mut self.is_unflushed) {
            self.mail.poll(&mut self.completions);
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.mail.poll(&mut self.completions);
        let mut moved = !self.completions.is_empty();
        for completion in self.completions.drain(..) {
            match self.mail.settle(completion) {
                Outcome::Received { buffer, len } => {
                    self.peers.accept(self.mail.message(buffer, len), sink);
                    self.mail.recycle(buffer);
                }
                Outcome::Failed { session, error } => {
                    self.peers.send_failed(&self.domain, session, error);
                }
                Outcome::Nothing => {}
            }
        }
        if self.peers.has_arrivals() {
            self.peers.admit_arrivals(&mut self.mail, sink);
        }
        if self.peers.owes() {
            self.peers.pay(&self.domain, &mut self.mail);
        }
        if let Some((reader, _)) = &mut self.rma
            && reader.is_busy()
        {
            moved |= reader.poll(&self.domain, sink);
        }
        if moved {
            self.nap = NAPS[0];
        }
        moved
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink) {
        // Hellos come as messages, and the engine may skip a link that has no peers yet.
        self.poll(sink);
        if self.last_watch.is_none_or(|last| now >= last + LAST_WORDS) {
            self.watch(now, sink);
        }
    }

    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.mail.port.wait_fd().into_iter().collect()
    }

    fn arm(&mut self) -> Arm {
        let is_behind = !self.completions.is_empty() || self.peers.has_arrivals();
        if is_behind || self.mail.port.has_work(&self.domain) {
            return Arm::Ready;
        }
        let nap = self.nap;
        self.nap = (nap + nap / 4).min(NAPS[1]);
        // The reader's endpoint has no descriptor, and moves its data only when polled.
        Arm::Sleep(Some(if self.is_reading() { NAPS[0] } else { nap }))
    }

    #[inline]
    fn has_backlog(&self, peer: PeerId) -> bool {
        let connection = self.peers.connections.get(peer);
        let to = connection.and_then(|connection| connection.destination);
        to.is_some_and(|to| self.mail.has_frames_for(to))
    }

    fn is_settled(&mut self, peer: PeerId) -> bool {
        let Some(connection) = self.peers.connections.get_mut(peer) else {
            return true;
        };
        let is_settled = connection.sequence.is_settled();
        if !is_settled && !connection.is_asking {
            let asked = connection.send(&self.domain, &mut self.mail, class::PING, EMPTY);
            connection.is_asking = asked.is_ok();
        }
        is_settled
    }

    fn counters(&self) -> LinkCounters {
        LinkCounters {
            rejected: self.peers.rejected,
            ..LinkCounters::default()
        }
    }

    unsafe fn expose(
        &mut self,
        _: PeerId,
        memory: Landing<'_>,
        access: Access,
    ) -> Option<Exposure> {
        let (_, ledger) = self.rma.as_mut().filter(|_| access == Access::Read)?;
        // SAFETY: the caller keeps the memory until `conceal` or the drop.
        unsafe { ledger.open(&self.domain, &self.mail.port, memory) }
    }

    fn conceal(&mut self, _to: PeerId, exposure: Exposure) {
        if let Some((_, ledger)) = &mut self.rma {
            ledger.close(exposure);
        }
    }

    unsafe fn one_sided(
        &mut self,
        peer: PeerId,
        remote: Remote,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        let connection = self.peers.connections.get(peer);
        let known = connection.and_then(|known| known.destination.zip(known.theirs));
        let (OneSided::Get(into), Some((reader, _)), Some((destination, (_, ledger)))) =
            (operation, &mut self.rma, known)
        else {
            return Started::Unsupported;
        };
        // SAFETY: the caller keeps the memory for as long as the reader needs it.
        unsafe {
            reader.start(Request {
                peer,
                name: self.mail.name(destination).to_vec(),
                ledger,
                remote,
                offset,
                into: Landing::from_raw(into.as_ptr(), into.len()),
                token,
            })
        }
    }
}
