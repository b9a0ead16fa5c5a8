//! The endpoint that works on the program's own memory.
//!
//! Only closing an endpoint stops its operations, and some providers answer a stale key by dropping
//! the connection. So this one carries no packets, is opened on first use, and can be closed at any
//! time.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tautline_abi::libfabric::{FI_READ, FI_RECV, FI_SEND, FI_WRITE, Void, fi_addr_t, fi_context2};
use tautline_hw::shared::{DestBuf, Mapping, SourceBuf};
use tautline_transport::OpenError;
use tautline_transport::memory::Table;
use tautline_transport::os::coarse_now;

use super::domain::{Domain, Local, map};
use super::offer::Offer;
use super::port::{Completion, Port};
use super::signals::keeping_signal_handlers;

/// How long it stays closed, or waits after failing to open. Closing stalls peers' transfers, so
/// they close theirs, and that must die out before new ones begin.
const REST: Duration = Duration::from_secs(5);
/// Addresses are not removed, since `efa` would lose its place with a peer that returns. With this
/// many, an idle port is closed.
const MAX_ADDRESSES: usize = 1 << 16;
const LOCAL_ACCESS: u64 = FI_READ | FI_WRITE | FI_SEND | FI_RECV;

/// Fields drop in the order that libfabric needs.
pub(super) struct Opened {
    pub port: Port,
    pins: Table<Local, ()>,
    /// The registration of the slots.
    pub slots: Local,
    /// By name, with the serial or the id that tells an endpoint from an earlier one of that name.
    addresses: HashMap<Vec<u8>, (u64, fi_addr_t)>,
    pub name: Vec<u8>,
    /// Never 0.
    pub serial: u64,
}

pub(super) struct SidePort {
    pub opened: Option<Opened>,
    offer: Offer,
    /// Each operation's context, and then its scratch.
    slots: Mapping,
    stride: usize,
    closed_until: Duration,
    has_warned: bool,
}

impl SidePort {
    /// For up to `slots` operations at once, each with `scratch` bytes to itself.
    ///
    /// # Safety
    ///
    /// Every later call must pass the domain that `offer` is for, which must outlive the result.
    pub unsafe fn new(offer: Offer, slots: usize, scratch: usize) -> Result<Self, OpenError> {
        let stride = (size_of::<fi_context2>() + scratch).next_multiple_of(64);
        Ok(Self {
            opened: None,
            offer,
            slots: map(slots * stride)?,
            stride,
            closed_until: Duration::ZERO,
            has_warned: false,
        })
    }

    /// The port, if it is open or can be opened.
    pub fn open(&mut self, domain: &Domain) -> Option<&mut Opened> {
        if self.opened.is_none() && coarse_now() >= self.closed_until {
            match keeping_signal_handlers(|| self.open_now(domain)) {
                Ok(opened) => self.opened = Some(opened),
                Err(why) => {
                    if !std::mem::replace(&mut self.has_warned, true) {
                        tracing::warn!(%why, "copying long messages, for want of a second endpoint");
                    }
                    self.close();
                }
            }
        }
        self.opened.as_mut()
    }

    #[cold]
    fn open_now(&self, domain: &Domain) -> Result<Opened, OpenError> {
        // Operations use their registrations until the endpoint is closed, which these would prevent.
        if domain.needs_local() && domain.binds_regions() {
            return Err(OpenError(
                "it binds local registrations to an endpoint".into(),
            ));
        }
        // SAFETY: see `new`. The slots outlive the port.
        let port = unsafe { Port::open(domain, self.offer.info, false) }?;
        Ok(Opened {
            pins: Table::new(0),
            // SAFETY: as above.
            slots: unsafe {
                domain.register_local(
                    &port.endpoint,
                    self.slots.view().as_source(),
                    FI_READ | FI_WRITE,
                )
            }?,
            name: port.name(domain)?,
            port,
            addresses: HashMap::default(),
            serial: tautline_transport::random() | 1,
        })
    }

    /// Stops every operation. Their pins must be kept until then.
    #[cold]
    pub fn close(&mut self) {
        self.opened = None;
        self.closed_until = coarse_now() + REST;
    }

    /// An operation's context.
    pub fn context(&self, slot: usize) -> Void {
        self.slots.view().skip(slot * self.stride).as_ptr().cast()
    }

    /// The bytes that an operation has to itself.
    pub fn scratch(&self, slot: usize) -> DestBuf<'_> {
        let all = self.slots.view().skip(slot * self.stride).take(self.stride);
        all.skip(size_of::<fi_context2>())
    }

    /// Drives the provider, and adds some of what has completed to `found`, with slots as contexts.
    pub fn poll(&mut self, found: &mut Vec<Completion>) {
        let (first, before) = (self.context(0).addr(), found.len());
        if let Some(opened) = &mut self.opened {
            opened.port.poll(found);
        }
        for completion in &mut found[before..] {
            completion.context = completion.context.wrapping_sub(first) / self.stride;
        }
    }

    pub fn tick(&mut self, domain: &Domain, now: Duration, is_idle: bool) {
        if let Some(opened) = &mut self.opened {
            opened.pins.tidy(now);
            opened.port.log_errors(domain);
            if is_idle && opened.addresses.len() >= MAX_ADDRESSES {
                self.close();
            }
        }
    }
}

impl Opened {
    /// What the provider needs to use `memory`. `None` if that would be a registration that cannot
    /// be kept.
    pub fn pin(&mut self, domain: &Domain, memory: SourceBuf<'_>) -> Option<Pin> {
        if !domain.needs_local() {
            return Some(Pin(None));
        }
        let pin = self.pins.pin_any(memory, |whole| {
            // SAFETY: the provider uses only bytes that are lent to it, and the pin is not bound to the port.
            unsafe { domain.register_local(&self.port.endpoint, whole, LOCAL_ACCESS) }.ok()
        });
        pin.map(|pin| Pin(Some(pin)))
    }

    /// The address of an endpoint, if it has been entered.
    pub fn known(&self, name: &[u8], serial: u64) -> Option<fi_addr_t> {
        let known = self.addresses.get(name).filter(|known| known.0 == serial);
        known.map(|known| known.1)
    }

    /// Enters an endpoint, in place of an earlier one of its name that `is_unused`.
    pub fn enter(
        &mut self,
        name: &[u8],
        serial: u64,
        is_unused: impl Fn(fi_addr_t) -> bool,
    ) -> Option<fi_addr_t> {
        if let Some(&(_, earlier)) = self.addresses.get(name) {
            if !is_unused(earlier) {
                return None;
            }
            self.addresses.remove(name);
            // SAFETY: it came from this port, and no operation uses it.
            unsafe { self.port.remove(earlier) };
        }
        let address = self.port.insert(name)?;
        self.addresses.insert(name.to_vec(), (serial, address));
        Some(address)
    }
}

/// Keeps an operation's memory registered, where it has to be.
#[derive(Default)]
pub(super) struct Pin(Option<Arc<Local>>);

impl Pin {
    pub fn descriptor(&self) -> Void {
        self.0
            .as_deref()
            .map_or(std::ptr::null_mut(), Local::descriptor)
    }
}
