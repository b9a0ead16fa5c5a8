//! An endpoint's life: binding, opening and closing.

use std::net::SocketAddr;

use slab::Slab;
use tautline_abi::libfabric::*;

use super::books::Books;
use super::call::OpClass;
use super::operations::Session;
use super::region::Regions;
use super::{Outputs, Vector};
use crate::bell::Bell;
use crate::status::{self, Status, ensure};

pub struct Endpoint {
    pub(super) engine: Option<tautline::Endpoint>,
    pub books: Books,
    pub(super) listen_at: Option<SocketAddr>,
    /// Whether the program can sleep on something that is bound to it.
    pub(super) has_sleepers: bool,
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn session<'a>(
        &'a mut self,
        outputs: &'a mut Outputs,
        vectors: &'a mut Slab<Vector>,
        regions: &'a Regions,
    ) -> Option<Session<'a>> {
        Some(Session {
            engine: self.engine.as_mut()?,
            books: &mut self.books,
            outputs,
            vectors,
            regions,
        })
    }

    pub(super) fn engine(&mut self) -> Option<&mut tautline::Endpoint> {
        self.engine.as_mut()
    }

    pub(super) fn is_open(&self) -> bool {
        self.engine.is_some()
    }

    /// One that was opened to spin cannot wake a sleeper.
    pub(super) fn can_wake(&mut self) -> bool {
        self.engine().is_some_and(|engine| engine.wait_fd().is_ok())
    }

    /// Has it wake whoever sleeps on the bell, if it can.
    pub(super) fn wake(&mut self, bell: &Bell) -> Status {
        let (can_wake, mut watched) = (self.can_wake(), Ok(()));
        if let Some(engine) = self.engine().filter(|_| can_wake) {
            // One by one, which leaves a level of nesting for the program's own sets.
            let each = engine.each_wait_fd(|fd| watched = watched.and_then(|()| bell.watch(fd)));
            each.map_err(|error| status::of(&error))?;
        }
        watched
    }

    /// False if it has work. One that cannot wake a sleeper does not stand in the way of sleep.
    pub(super) fn arm(&mut self) -> bool {
        !self.can_wake() || self.engine.as_mut().is_some_and(|engine| engine.arm())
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
            false => FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
        };
        ensure(flags & !allowed == 0, FI_EBADFLAGS)?;
        for (outlet, flag) in self
            .books
            .remote
            .iter_mut()
            .zip([FI_REMOTE_READ, FI_REMOTE_WRITE])
        {
            if flags & flag != 0 {
                ensure(outlet.counter.is_none(), FI_EINVAL)?;
                outlet.counter = Some(index);
            }
        }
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
        let mut outlets = self.books.outlets.iter().chain(&self.books.remote);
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
