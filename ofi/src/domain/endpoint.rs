//! An endpoint's life: binding, opening and closing.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use tautline::{Address, Claim, Config, Peer, Wait};
use tautline_abi::libfabric::*;

use super::call::OpClass;
use super::messages::Pool;
use super::operations::Session;
use super::outputs::Outlet;
use super::pending::Pendings;
use super::{Domain, Outputs, Vector};
use crate::status::{self, Status, ensure};

/// MPI lets a program post any number of sends before their receives, so back-pressure can turn
/// into a deadlock. It is kept as the last defence of the receiver's memory.
const UNEXPECTED_LIMIT: usize = 1 << 30;

pub struct Endpoint {
    engine: Option<tautline::Endpoint>,
    pub books: Books,
    listen_at: Option<SocketAddr>,
    /// Whether the program can sleep on something that is bound to it.
    has_sleepers: bool,
}

/// What libfabric keeps for an endpoint beside the engine's own state.
#[derive(Default)]
pub struct Books {
    pub(super) index: u32,
    pub(super) caps: u64,
    pub transmit_flags: u64,
    pub receive_flags: u64,
    pub min_multi_recv: usize,
    /// By [`OpClass`].
    pub(super) outlets: [Outlet; 4],
    pub(super) vector: Option<usize>,
    /// The engine's handles, by address, once they have been used.
    pub(super) peers: Vec<Option<Peer>>,
    pub(super) pending: Pendings,
    /// How many of those hold a copy of the program's buffer.
    pub(super) copies: usize,
    /// Multi-receive buffers, oldest first.
    pub(super) pools: VecDeque<Pool>,
    /// By the address of the context that claimed them.
    pub(super) claims: HashMap<usize, Claim>,
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn session<'a>(
        &'a mut self,
        outputs: &'a mut Outputs,
        vectors: &'a mut Slab<Vector>,
    ) -> Option<Session<'a>> {
        Some(Session {
            engine: self.engine.as_mut()?,
            books: &mut self.books,
            outputs,
            vectors,
        })
    }

    pub(super) fn engine(&mut self) -> Option<&mut tautline::Endpoint> {
        self.engine.as_mut()
    }

    pub(super) fn is_open(&self) -> bool {
        self.engine.is_some()
    }

    pub(super) fn wait_fd(&mut self) -> Option<BorrowedFd<'_>> {
        self.engine.as_mut()?.wait_fd().ok()
    }

    /// False if it has work. One that cannot wake a sleeper does not stand in the way of sleep.
    pub(super) fn arm(&mut self) -> bool {
        self.wait_fd().is_none() || self.engine.as_mut().is_some_and(|engine| engine.arm())
    }

    /// Binds the object of this class and index. `wakes` says whether the program sleeps on it.
    pub fn bind(&mut self, class: usize, index: usize, flags: u64, wakes: bool) -> Status {
        self.has_sleepers |= wakes;
        if class == FI_CLASS_AV {
            ensure(self.books.vector.is_none(), FI_EINVAL)?;
            self.books.vector = Some(index);
            return Ok(());
        }
        let is_queue = class == FI_CLASS_CQ;
        let allowed = match is_queue {
            true => FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION,
            false => FI_SEND | FI_RECV | FI_READ | FI_WRITE,
        };
        ensure(flags & !allowed == 0, FI_EBADFLAGS)?;
        for way in OpClass::ALL {
            let outlet = &mut self.books.outlets[way as usize];
            let side = if way == OpClass::Receive {
                FI_RECV
            } else {
                FI_SEND
            };
            if is_queue && flags & side != 0 {
                ensure(outlet.queue.is_none(), FI_EINVAL)?;
                outlet.queue = Some(index);
                outlet.is_selective = flags & FI_SELECTIVE_COMPLETION != 0;
            } else if !is_queue && flags & way.flag() != 0 {
                ensure(outlet.counter.is_none(), FI_EINVAL)?;
                outlet.counter = Some(index);
            }
        }
        Ok(())
    }

    pub(super) fn is_bound_to(&self, class: usize, index: usize) -> bool {
        let mut outlets = self.books.outlets.iter();
        match class {
            FI_CLASS_AV => self.books.vector == Some(index),
            FI_CLASS_CQ => outlets.any(|outlet| outlet.queue == Some(index)),
            _ => outlets.any(|outlet| outlet.counter == Some(index)),
        }
    }

    pub(super) fn forget_address(&mut self, vector: usize, at: fi_addr_t) {
        if let Some(peer) = self.books.peers.get_mut(at as usize)
            && self.books.vector == Some(vector)
        {
            *peer = None;
        }
    }
}

impl Domain {
    /// Adds an endpoint, which is opened once its bindings say how it will wait.
    pub fn add_endpoint(
        &mut self,
        caps: u64,
        flags: [u64; 2],
        listen_at: Option<SocketAddr>,
    ) -> usize {
        let books = Books {
            index: self.endpoints.vacant_key() as u32,
            caps,
            transmit_flags: flags[0],
            receive_flags: flags[1],
            min_multi_recv: 64,
            ..Books::default()
        };
        self.endpoints.insert(Endpoint {
            engine: None,
            books,
            listen_at,
            has_sleepers: false,
        })
    }

    pub fn enable(&mut self, index: usize) -> Status {
        let endpoint = &self.endpoints[index];
        ensure(endpoint.books.vector.is_some(), FI_ENOAV)?;
        // Peers need not pay for waking an endpoint that only ever polls.
        self.open(
            index,
            if endpoint.has_sleepers {
                Wait::Adaptive
            } else {
                Wait::Spin
            },
        )
    }

    /// An endpoint's address. If it is not enabled yet, it may still be bound to anything.
    pub fn address(&mut self, index: usize) -> Status<Address> {
        self.open(index, Wait::Adaptive)?;
        Ok(self.session(index)?.engine.address())
    }

    fn open(&mut self, index: usize, wait: Wait) -> Status {
        let endpoint = &mut self.endpoints[index];
        if endpoint.is_open() {
            return Ok(());
        }
        // A rank may compute for hours without polling, so silence proves nothing.
        let config = Config::new().request(self.request.clone()).wait(wait);
        let config = config
            .unexpected_limit(UNEXPECTED_LIMIT)
            .unreachable_after(Duration::MAX);
        let failed = |error| status::of(&error);
        let mut engine = config.open().map_err(failed)?;
        if let Some(at) = endpoint.listen_at {
            engine.listen(at, None).map_err(failed)?;
        }
        if wait != Wait::Spin {
            let fd = engine.wait_fd().map_err(failed)?;
            let mut bells = self.bells.iter().filter_map(|bell| bell.upgrade());
            bells.try_for_each(|bell| bell.watch(fd))?;
        }
        for (&key, &(memory, access)) in &self.windows {
            // SAFETY: a window's memory is valid until `close_window`, which revokes it here too.
            unsafe { engine.register_raw(key.into(), memory, access) }.map_err(failed)?;
        }
        endpoint.engine = Some(engine);
        self.session(index)?.await_notice();
        Ok(())
    }

    /// Removes an endpoint and drops its unfinished operations, as `fi_close` must. What has been
    /// reported as sent may still have to leave through the engine that this returns.
    pub fn remove_endpoint(&mut self, index: usize) -> Option<tautline::Endpoint> {
        let Endpoint { engine, books, .. } = self.endpoints.remove(index);
        for (_, queue) in &mut self.outputs.queues {
            queue.forget_sources(books.index);
        }
        let mut engine = engine?;
        for pending in books.pending.iter().filter(|one| !one.holds_copy) {
            engine.abandon(pending.ticket);
        }
        for key in self.windows.keys() {
            engine.revoke((*key).into());
        }
        let counts = engine.counters();
        tracing::info!(
            sent = counts.messages_sent,
            received = counts.messages_received,
            one_sided = counts.one_sided,
            "closing an endpoint"
        );
        Some(engine)
    }
}
