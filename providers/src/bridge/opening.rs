//! Opening a provider of libfabric's, with RMA if it can serve that.

use tautline_abi::libfabric::{
    FI_MSG, FI_OPT_EFA_EMULATED_READ, FI_READ, FI_RECV, FI_REMOTE_READ, FI_RMA, FI_SEND,
};
use tautline_transport::datagram::{HEADER, MIN_BODY};
use tautline_transport::{Address, Caps, Driver, OpenError, PROVIDERS, Route, Setup};

use super::bounce::BounceBuffers;
use super::domain::Domain;
use super::library::Library;
use super::link::{Libfabric, is_over_ip};
use super::liveness_socket::LivenessSocket;
use super::mr_table::MrTable;
use super::offer::Offer;
use super::port::Port;
use super::reader::Reader;
use super::signals::keeping_signal_handlers;

const MESSAGES: u64 = FI_MSG | FI_SEND | FI_RECV;
const READS: u64 = FI_RMA | FI_READ | FI_REMOTE_READ;

/// It is not taken from the spec, since safe code can make one that names any file.
const LIBRARY: &str = "libfabric.so.1";

/// Says which of libfabric's providers may read by RMA.
///
/// # Safety
///
/// A provider that answers a read by copying in user space may do so after the memory has been
/// freed. `allows` must be false for those.
pub unsafe trait SafeReads {
    /// Whether the provider that libfabric knows by this name may.
    fn allows(provider: &str) -> bool;
}

/// The providers whose built-in specs have a `max_copy`. No other spec can turn RMA on.
#[derive(Debug)]
pub struct KnownProviders;

// SAFETY: a NIC answers the reads of those.
unsafe impl SafeReads for KnownProviders {
    fn allows(provider: &str) -> bool {
        let builtin = PROVIDERS
            .iter()
            .find(|spec| spec.name == provider && spec.select.library == Some(LIBRARY));
        builtin.is_some_and(|spec| spec.limit("max_copy") > Some(0))
    }
}

impl<R: SafeReads> Driver for Libfabric<R> {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        keeping_signal_handlers(|| {
            let library = Library::get(LIBRARY)?;
            if !is_over_ip(setup.spec) {
                return Self::open_at(library, setup, None);
            }
            // Providers do not agree on how to say that a port is taken, so the kernel is asked.
            let at = tautline_transport::ip::bind_allowed_port(setup, |at| {
                std::net::TcpListener::bind(at).map(|_| at)
            })?;
            Self::open_at(library, setup, Some(at))
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        self.name.clone()
    }

    fn missing_caps(&self) -> Caps {
        let is_missing = self.setup.sleeps && self.bounce.port.wait_fd().is_none();
        Caps::from_iter(is_missing.then_some(Caps::WAIT_FD))
    }
}

impl<R: SafeReads> Libfabric<R> {
    fn open_at(
        library: &'static Library,
        setup: &Setup,
        at: Option<std::net::SocketAddr>,
    ) -> Result<Self, OpenError> {
        let spec = setup.spec;
        let limit = |name| {
            let missing = || OpenError(format!("the spec of {} lacks `limits.{name}`", spec.name));
            spec.limit(name).ok_or_else(missing)
        };
        // The reader's endpoint is never dialled, so any port will do for it.
        let reader_at = at.map(|mut at| {
            at.set_port(0);
            at
        });
        let for_reader = (limit("max_copy")? > 0 && R::allows(spec.name))
            .then(|| Offer::find(library, setup, MESSAGES | READS, reader_at).ok())
            .flatten();
        let caps = MESSAGES | for_reader.as_ref().map_or(0, |_| READS);
        let domain = Domain::open(Offer::find(library, setup, caps, at)?)?;
        let room = domain.max_message.saturating_sub(HEADER);
        let max_frame = limit("max_frame")?.min(room);
        if max_frame < MIN_BODY {
            return Err(OpenError(format!("its messages hold only {room} bytes")));
        }

        let wants_fd = setup.sleeps && spec.caps.contains(Caps::WAIT_FD);
        // SAFETY: all of these belong to this domain, which is declared, and so dropped, last.
        let (bounce, rma) = unsafe {
            let port = Port::open(&domain, domain.offer.info, wants_fd)?;
            let bounce = BounceBuffers::new(
                &domain,
                port,
                max_frame,
                spec.limit("max_burst").unwrap_or(0),
            )?;
            // An emulated read is a copy by this process, which could outlast the memory.
            let is_native = spec.name != "efa" || bounce.port.denies(FI_OPT_EFA_EMULATED_READ);
            let rma = match for_reader.filter(|_| is_native && domain.caps & READS == READS) {
                Some(offer) => Some((Reader::new(offer)?, MrTable::new(&domain, &bounce.port)?)),
                None => None,
            };
            (bounce, rma)
        };

        let name = bounce.port.name(&domain)?;
        if name.len() > Address::MAX_IFACE_ADDRESS {
            let (len, most) = (name.len(), Address::MAX_IFACE_ADDRESS);
            return Err(OpenError(format!(
                "its address takes {len} bytes, and ours holds {most}"
            )));
        }
        let liveness_socket = LivenessSocket::light(setup.identity);
        let liveness_socket =
            liveness_socket.map_err(|error| OpenError::os("binding a Unix socket", error))?;
        let route = Route {
            has_late_writes: false,
            spec,
            device: setup.device.name.clone(),
            mode: rma.as_ref().map_or("messages", |_| "messages and RMA"),
            max_frame,
            max_stream_frame: max_frame,
            max_eager: limit("max_eager")?,
            max_copy: limit("max_copy")?.min(domain.max_message),
        };
        Ok(Self {
            rma,
            bounce,
            domain,
            liveness_socket,
            route,
            name,
            setup: setup.clone(),
            chores: Default::default(),
            reads: Default::default(),
        })
    }
}
