//! The ways to peers.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use slab::Slab;
use tautline_transport::datagram::{HEADER, MIN_BODY};
use tautline_transport::{Address, Loss};
use zerocopy::FromBytes;

use super::Efa;
use super::spec::{self, IfaceAddress, Request};
use crate::rdma::{AddressHandle, queue_key};

/// The way to one endpoint.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// A request to it that carries nothing yet.
    pub(super) blank: Request,
    pub(super) max_packet: usize,
    /// Its place in [`Paths`].
    pub(super) index: usize,
}

impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        self.blank == other.blank
    }
}

#[derive(Debug)]
pub(super) struct State {
    pub path: Path,
    /// Its packets that the device has, or that wait to be tried again.
    pub in_flight: usize,
    pub is_forgotten: bool,
    /// All endpoints on one host share a handle.
    _handle: Arc<(AddressHandle, u16)>,
}

/// Every path that is in use or has packets in flight.
#[derive(Debug, Default)]
pub(super) struct Paths {
    pub states: Slab<State>,
    handles: HashMap<[u8; 16], Weak<(AddressHandle, u16)>>,
}

impl Paths {
    pub fn resolve(
        &mut self,
        efa: &Efa,
        address: &Address,
        own_max_packet: usize,
    ) -> Result<Path, Loss> {
        let iface_address = address
            .iface_address(spec::SPEC.wire_id)
            .and_then(|bytes| IfaceAddress::read_from_bytes(bytes).ok());
        let iface_address = (iface_address
            .filter(|it| usize::from(it.max_packet()) >= super::MIN_PACKET))
        .ok_or_else(|| Loss::misbehaved("a malformed address"))?;
        let handle = match self
            .handles
            .get(iface_address.gid())
            .and_then(Weak::upgrade)
        {
            Some(handle) => handle,
            None => {
                let doing = "finding a way to it, which EFA has only within one subnet";
                let handle = Arc::new(
                    efa.address_handle(*iface_address.gid())
                        .map_err(|error| Loss::os(doing, error))?,
                );
                if self.handles.len() > 2 * self.states.len() {
                    self.handles.retain(|_, other| other.strong_count() > 0);
                }
                self.handles
                    .insert(*iface_address.gid(), Arc::downgrade(&handle));
                handle
            }
        };
        let path = Path {
            blank: Request::to(
                handle.1,
                iface_address.queue_pair(),
                queue_key(address.identity()),
            ),
            max_packet: own_max_packet.min(iface_address.max_packet().into()),
            index: self.states.vacant_key(),
        };
        self.states.insert(State {
            path,
            in_flight: 0,
            is_forgotten: false,
            _handle: handle,
        });
        Ok(path)
    }

    pub fn forget(&mut self, index: usize) {
        if let Some(state) = self.states.get_mut(index) {
            state.is_forgotten = true;
            if state.in_flight == 0 {
                self.states.remove(index);
            }
        }
    }

    /// Counts the end of one packet's flight.
    #[inline(always)]
    pub fn land(&mut self, index: usize) {
        if let Some(state) = self.states.get_mut(index) {
            state.in_flight -= 1;
            if state.is_forgotten {
                self.drop_if_idle(index);
            }
        }
    }

    #[cold]
    fn drop_if_idle(&mut self, index: usize) {
        self.forget(index);
    }
}

pub(super) const MIN_PACKET: usize = HEADER + MIN_BODY;
