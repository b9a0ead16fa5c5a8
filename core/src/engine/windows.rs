//! The target's side of one-sided operations.

#![forbid(unsafe_code)]

use std::collections::hash_map::Entry;

use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::{Access, Atomic, PeerId, Transport};

use super::connection::Control;
use super::extents::Extents;
use super::memory::View;
use super::state::State;
use super::stream::{Destination, Inflow, Outflow, Source};
use super::window_table::Window;
use super::wire::{SHORT_FRAME, Violation};
use super::{Engine, OWN, wire};
use crate::{Custodian, Denial, SharedBuffer};

impl State {
    #[inline(always)]
    pub(super) fn reply(
        &mut self,
        to: PeerId,
        theirs: u64,
        outcome: Result<u64, Denial>,
        key: Option<u64>,
    ) {
        let key = key.filter(|key| outcome.is_ok() && !self.undescribed.contains(&(to, *key)));
        if let Some(connection) = self.peers.connection(to) {
            connection.control.push_back(Control::Reply {
                theirs,
                outcome,
                key,
            });
            self.attend(to);
        }
    }

    pub(super) fn serve_put(
        &mut self,
        from: PeerId,
        theirs: u64,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (request, first) = payload.read::<wire::Request>().ok_or(SHORT_FRAME)?;
        let (key, offset, len) = (request.key.get(), request.offset.get(), request.len.get());
        self.expect_no_inflow(from)?;
        let admitted = self.windows.admit(key, offset, len, Access::Write);
        if let Ok(into) = admitted
            && into.len() == first.len()
            && len == first.len() as u64
        {
            into.copy_from(first);
            self.windows.served(key, Ok(0), true);
            self.reply(from, theirs, Ok(0), Some(key));
            return Ok(());
        }
        let denial = admitted.err();
        let destination = Destination::Window {
            key,
            is_list: false,
            theirs,
            denial,
        };
        self.begin_inflow(
            from,
            Inflow::new(destination, offset as usize, len as usize),
            first,
        )
    }

    pub(super) fn serve_get(
        &mut self,
        from: PeerId,
        theirs: u64,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (request, _) = payload.read::<wire::Request>().ok_or(SHORT_FRAME)?;
        let (key, offset) = (request.key.get(), request.offset.get());
        match (
            self.windows
                .admit(key, offset, request.len.get(), Access::Read),
            self.peers.connection(from),
        ) {
            (Ok(bytes), Some(connection))
                if (1..=connection.sizes.after_head).contains(&bytes.len())
                    && self.undescribed.contains(&(from, key)) =>
            {
                let len = bytes.len();
                connection.control.push_back(Control::Got {
                    theirs,
                    key,
                    offset,
                    len,
                });
            }
            (Ok(_), Some(connection)) => {
                let base = offset as usize;
                connection.ask(Outflow::new(
                    Source::Window { key, base },
                    base..base + request.len.get() as usize,
                    theirs,
                ));
            }
            (Err(denial), Some(connection)) if offset == wire::WHERE_ON_DEVICE => {
                let (outcome, key) = (Err(denial), self.windows.is_on_device(key).then_some(key));
                connection.control.push_back(Control::Reply {
                    theirs,
                    outcome,
                    key,
                });
            }
            (denied, _) => self.reply(from, theirs, denied.map(|_| 0), None),
        }
        Ok(())
    }

    /// The span is that of the whole operation, so that one which is denied touches nothing.
    pub(super) fn serve_list(
        &mut self,
        from: PeerId,
        kind: u8,
        theirs: u64,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (request, rest) = payload.read::<wire::ListRequest>().ok_or(SHORT_FRAME)?;
        let (key, position) = (request.key.get(), request.position.get());
        let list = Extents::read(
            position,
            rest.take(wire::MAX_EXTENTS * size_of::<wire::Extent>()),
        );
        let list = list.ok_or("a malformed list of pieces")?;
        let (is_put, range) = (kind == wire::PUT_LIST, position as usize..list.end());
        let access = if is_put { Access::Write } else { Access::Read };
        let denial = self.windows.admit(key, 0, request.span.get(), access).err();
        if is_put {
            self.expect_no_inflow(from)?;
        }
        match (self.peers.connection(from), denial) {
            (Some(connection), _) if is_put => {
                connection.put_list = list;
                let destination = Destination::Window {
                    key,
                    is_list: true,
                    theirs,
                    denial,
                };
                self.begin_inflow(
                    from,
                    Inflow::new(destination, range.start, range.len()),
                    SourceBuf::EMPTY,
                )?;
            }
            (Some(connection), None) => {
                connection.get_lists.push_back(list);
                connection.ask(Outflow::new(Source::List(key), range, theirs));
            }
            (_, denial) => self.reply(from, theirs, denial.map_or(Ok(0), Err), None),
        }
        Ok(())
    }

    pub(super) fn serve_atomic(
        &mut self,
        from: PeerId,
        theirs: u64,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (request, _) = payload.read::<wire::AtomicRequest>().ok_or(SHORT_FRAME)?;
        let (atomic, width) = request.operation().ok_or("an unknown atomic operation")?;
        let key = request.key.get();
        let cell = self
            .windows
            .admit(key, request.offset.get(), width as u64, Access::ReadWrite);
        let why = |cell: DestBuf<'_>| {
            if cell.is_empty() {
                Denial::DeviceAtomic
            } else {
                Denial::Alignment
            }
        };
        let outcome = cell.and_then(|cell| cell.atomic(atomic, width).ok_or_else(|| why(cell)));
        self.windows.served(key, outcome, atomic != Atomic::Load);
        self.reply(from, theirs, outcome, Some(key));
        Ok(())
    }
}

impl<T: Transport> Engine<T> {
    /// False if the key is taken.
    pub fn open_window(
        &mut self,
        key: u64,
        memory: View,
        access: Access,
        owner: Option<SharedBuffer>,
    ) -> bool {
        let Entry::Vacant(entry) = self.state.windows.0.entry(key) else {
            return false;
        };
        self.state.undescribed.clear();
        entry.insert(Window {
            memory,
            access,
            custodian: None,
            _owner: owner,
            mrs: Vec::new(),
            #[cfg(feature = "cuda")]
            device: None,
        });
        true
    }

    pub fn set_custodian(&mut self, key: u64, custodian: Option<Box<dyn Custodian>>) {
        if let Some(window) = self.state.windows.0.get_mut(&key) {
            window.custodian = custodian;
        }
    }

    pub fn has_windows(&self) -> bool {
        !self.state.windows.0.is_empty()
    }

    /// False if no window has the key.
    pub fn close_window(&mut self, key: u64) -> bool {
        let Some(mut window) = self.state.windows.0.remove(&key) else {
            return false;
        };
        for mr in window.mrs.drain(..) {
            self.link.deregister_mr(mr, false);
        }
        #[cfg(feature = "cuda")]
        if window.is_on_device() {
            self.state.stop_staging_into(key);
        }
        true
    }

    /// How a peer that has shown the key can reach the window directly, if the link allows it.
    pub(super) fn describe_window(&mut self, to: PeerId, key: u64) -> Option<wire::WindowInfo> {
        let window = self
            .state
            .windows
            .0
            .get_mut(&key)
            .filter(|window| window.custodian.is_none())?;
        let (len, access) = (window.len(), window.access);
        let remote = match window.is_on_device() {
            #[cfg(feature = "cuda")]
            true => self.open_device_window(to, key)?,
            _ if to == OWN => return None,
            _ => window.open_to(&mut self.link, to, window.memory)?,
        };
        Some(wire::WindowInfo {
            len: (len as u64).into(),
            access: access as u8,
            reachable: remote.into(),
        })
    }
}
