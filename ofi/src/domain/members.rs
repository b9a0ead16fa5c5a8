//! Adding to a domain's endpoints and address vectors.

use std::net::SocketAddr;
use std::time::Duration;

use tautline::{Config, Peer, Progress, Wait};
use tautline_abi::libfabric::*;

use super::Domain;
use super::atomic_request::MAX_REQUEST;
use super::books::Books;
use crate::domain::Endpoint;
use crate::name::{Format, Name};
use crate::status;
use crate::status::{Status, ensure};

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
            dialect: self.dialect.clone(),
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
    pub fn name(&mut self, index: usize) -> Status<Name> {
        self.open(index, Wait::Adaptive)?;
        let listens_at = self.endpoints[index].listen_at;
        let Some(mut at) = listens_at.filter(|_| self.dialect.format == Format::Socket) else {
            return Ok(Name::Endpoint(self.session(index)?.engine.address()));
        };
        if let Some(ip) = self.dialect.ip.filter(|_| at.ip().is_unspecified()) {
            at.set_ip(ip.into());
        }
        Ok(Name::Place(at))
    }

    pub(super) fn open(&mut self, index: usize, wait: Wait) -> Status {
        let background_work = self.background_work();
        let endpoint = &mut self.endpoints[index];
        if endpoint.is_open() {
            return Ok(());
        }
        let failed = |error| status::of(&error);
        let config = Config::new().request(self.request.clone()).wait(wait);
        let config = match Progress::from_env().map_err(|error| failed(error.into()))? {
            Progress::Auto => config,
            // A rank may then compute for hours without answering, so silence proves nothing.
            Progress::Manual => config.unreachable_after(Duration::MAX),
        };
        let config = config.unexpected_limit(UNEXPECTED_LIMIT);
        let mut engine = config.open().map_err(failed)?;
        if let Some(at) = &mut endpoint.listen_at {
            *at = engine
                .listen(*at, self.dialect.token.as_deref())
                .map_err(failed)?;
        }
        if wait != Wait::Spin {
            engine.wait_fd().map_err(failed)?;
        }
        engine.on_background_progress(background_work);
        endpoint.engine = Some(engine);
        let mut bells = self.bells.iter().filter_map(|bell| bell.upgrade());
        bells.try_for_each(|bell| endpoint.wake(&bell))?;
        self.expose_all(index)?;
        let mut session = self.session(index)?;
        session.await_notice();
        session.await_atomic_request(vec![0; MAX_REQUEST]);
        Ok(())
    }

    /// Removes an endpoint and drops its unfinished operations, as `fi_close` must. What has been
    /// reported as sent may still have to leave through the engine that this returns.
    pub fn remove_endpoint(&mut self, index: usize) -> Option<tautline::Endpoint> {
        if let Ok(mut session) = self.session(index) {
            // Some may have been injected, and the program counts on those.
            let held = session.books.lanes.release_all();
            session.send_requests(held);
        }
        let Endpoint { engine, books, .. } = self.endpoints.remove(index);
        for (_, queue) in &mut self.outputs.queues {
            queue.forget_sources(books.index);
        }
        let mut engine = engine?;
        for pending in books.pending.iter().filter(|one| !one.holds_copy) {
            engine.abandon(pending.ticket);
        }
        for key in self.regions.open.keys() {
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

impl Domain {
    pub fn remove_address(&mut self, index: usize, at: fi_addr_t) -> Status {
        let vector = &mut self.vectors[index];
        if let Name::Endpoint(address) = vector.get(at)?
            && vector.by_address.get(&address) == Some(&at)
        {
            vector.by_address.remove(&address);
        }
        vector.names[at as usize] = None;
        vector.free.insert(at as usize);
        for (_, endpoint) in &mut self.endpoints {
            endpoint.forget_address(index, at);
        }
        Ok(())
    }

    /// A peer's place in its endpoint's address vector.
    pub fn source(&mut self, (endpoint, peer): (u32, Peer)) -> Option<fi_addr_t> {
        let session = self.session(endpoint as usize).ok()?;
        let address = session.engine.address_of(peer)?;
        let vector = &session.vectors[session.books.vector?];
        vector.by_address.get(&address).copied()
    }
}

/// MPI lets a program post any number of sends before their receives, so back-pressure can turn
/// into a deadlock. It is kept as the last defence of the receiver's memory.
pub(super) const UNEXPECTED_LIMIT: usize = 1 << 30;
