//! A libfabric domain: its endpoints, and the objects that they share.

mod arithmetic;
mod atomic_order;
mod atomic_request;
mod atomic_target;
mod atomics;
mod books;
mod call;
mod dialling;
mod endpoint;
mod gpu;
mod members;
mod memory;
mod messages;
mod operations;
mod outputs;
mod pending;
mod pools;
mod region;
mod vector;

use std::sync::{Arc, Weak};

use slab::Slab;
use tautline::select::Request;
use tautline_abi::libfabric::*;
use tautline_transport::gate::Gate;

pub use self::atomics::{Family, Operands, atomic_limits};
pub use self::call::Call;
pub use self::endpoint::Endpoint;
pub use self::gpu::DeviceRegion;
pub use self::memory::Place;
pub use self::messages::Tag;
pub use self::operations::Session;
pub use self::outputs::{Counter, Entries, Entry, Outputs, Reader};
use self::region::Regions;
pub use self::vector::Vector;
use crate::bell::Bell;
use crate::dialect::Dialect;
use crate::status::{Status, ensure};

/// Objects are named by their index in the table of their kind.
pub struct Domain {
    pub endpoints: Slab<Endpoint>,
    pub outputs: Outputs,
    pub vectors: Slab<Vector>,
    /// The open queues and counters of each poll set, by class and index.
    pub poll_sets: Slab<Vec<((usize, usize), *mut fid)>>,
    regions: Regions,
    /// Makes each key that the plug-in chooses differ from the last one at its address.
    key_serial: u16,
    /// Whether any counter counts peers' operations.
    counts_served: bool,
    pub dialect: Dialect,
    request: Request,
    /// The way in for the progress thread.
    gate: Weak<Gate<Domain>>,
    bells: Vec<Weak<Bell>>,
    /// The bells of threads that have prepared to sleep.
    sleepers: Vec<Arc<Bell>>,
    /// How many polls in a row found nothing.
    pub idle_polls: u32,
}

// SAFETY: the pointers inside are the program's contexts and buffers, which libfabric lets any
// thread that may enter the domain use.
unsafe impl Send for Domain {}

impl Domain {
    pub fn new(request: Request, dialect: Dialect, gate: Weak<Gate<Domain>>) -> Self {
        Self {
            gate,
            endpoints: Slab::new(),
            outputs: Outputs::default(),
            vectors: Slab::new(),
            poll_sets: Slab::new(),
            regions: Regions::default(),
            key_serial: 0,
            counts_served: false,
            dialect,
            request,
            bells: Vec::new(),
            sleepers: Vec::new(),
            idle_polls: 0,
        }
    }

    /// An endpoint that is open, with what its operations need.
    #[inline(always)]
    pub fn session(&mut self, endpoint: usize) -> Status<Session<'_>> {
        self.rouse();
        let endpoint = self.endpoints.get_mut(endpoint);
        let session = endpoint
            .and_then(|open| open.session(&mut self.outputs, &mut self.vectors, &self.regions));
        session.ok_or(FI_EOPBADSTATE)
    }

    /// Moves every endpoint on, since each may be what another one's peer is waiting for.
    #[inline(always)]
    pub fn progress(&mut self) {
        self.rouse();
        self.progress_each(|session| session.progress());
    }

    /// As [`Domain::progress`], for a reader that takes entries before they are queued.
    #[inline(always)]
    pub fn progress_for(&mut self, reader: &mut impl Reader) {
        self.rouse();
        self.progress_each(
            #[inline(always)]
            |session| match reader.has_room() && session.outputs.queues[reader.queue()].is_empty() {
                true => session.progress_for(reader),
                false => session.progress(),
            },
        );
    }

    #[inline(always)]
    fn progress_each(&mut self, mut progress: impl FnMut(&mut Session<'_>) -> bool) -> bool {
        let mut moved = false;
        for (_, endpoint) in &mut self.endpoints {
            if let Some(mut session) =
                endpoint.session(&mut self.outputs, &mut self.vectors, &self.regions)
            {
                moved |= progress(&mut session);
                if self.counts_served {
                    moved |= session.count_tally();
                }
            }
        }
        self.idle_polls = if moved {
            0
        } else {
            self.idle_polls.wrapping_add(1)
        };
        moved
    }

    /// What the progress thread is to do when operations have ended while the program is away:
    /// peers' atomics wait for that, and so does the next message for a multi-receive buffer.
    fn background_work(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let gate = self.gate.clone();
        move || {
            gate.upgrade().is_none_or(|gate| {
                let done = gate.try_lock().map(|mut domain| domain.progress());
                done.is_some() || gate.is_closed()
            })
        }
    }

    /// Any use of an endpoint undoes its readiness for sleep, and may finish what a sleeper awaits.
    #[inline(always)]
    pub fn rouse(&mut self) {
        if !self.sleepers.is_empty() {
            self.ring_sleepers();
        }
    }

    #[cold]
    fn ring_sleepers(&mut self) {
        self.sleepers.drain(..).for_each(|bell| bell.ring());
    }

    /// Has the domain's endpoints, present and future, wake whoever sleeps on a bell.
    pub fn add_bell(&mut self, bell: &Arc<Bell>) -> Status {
        for (_, endpoint) in &mut self.endpoints {
            endpoint.wake(bell)?;
        }
        self.bells.retain(|other| other.strong_count() > 0);
        self.bells.push(Arc::downgrade(bell));
        Ok(())
    }

    /// Prepares a sleep on `bell`, unless the condition `is_met` or there is work to do.
    pub fn arm(&mut self, bell: &Arc<Bell>, is_met: impl Fn(&Outputs) -> bool) -> bool {
        self.sleepers.retain(|other| !Arc::ptr_eq(other, bell));
        bell.hush();
        let moved = self.progress_each(|session| session.progress());
        let mut endpoints = self.endpoints.iter_mut();
        // If all goes well, the endpoints are ready again for the other sleepers too.
        let may_sleep = !moved && endpoints.all(|(_, one)| one.arm()) && !is_met(&self.outputs);
        match may_sleep {
            true => self.sleepers.push(Arc::clone(bell)),
            false => self.rouse(),
        }
        may_sleep
    }

    /// Whether some endpoint gives no sign when it has work.
    pub fn needs_polling(&mut self) -> bool {
        let mut endpoints = self.endpoints.iter_mut();
        endpoints.any(|(_, endpoint)| endpoint.is_open() && !endpoint.can_wake())
    }

    /// Removes the object of this class and index, unless an endpoint is bound to it.
    pub fn remove_unbound(&mut self, class: usize, index: usize) -> Status {
        let mut endpoints = self.endpoints.iter();
        ensure(
            !endpoints.any(|(_, one)| one.is_bound_to(class, index)),
            FI_EBUSY,
        )?;
        for (_, set) in &mut self.poll_sets {
            set.retain(|(other, _)| *other != (class, index));
        }
        match class {
            FI_CLASS_AV => drop(self.vectors.remove(index)),
            FI_CLASS_CQ => drop(self.outputs.queues.remove(index)),
            _ => {
                for region in self.regions.open.values_mut() {
                    region.counter.take_if(|counter| *counter == index);
                }
                self.outputs.counters.remove(index);
            }
        }
        Ok(())
    }
}
