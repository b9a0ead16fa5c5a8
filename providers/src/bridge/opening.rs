//! Opening a provider of libfabric's, with RMA if it can serve that.

use tautline_abi::libfabric::*;
use tautline_transport::datagram::{HEADER, MIN_BODY};
use tautline_transport::{Address, Caps, Driver, OpenError, PROVIDERS, Route, Setup};

use super::bodies::Bodies;
use super::bounce::BounceBuffers;
use super::domain::Domain;
use super::door::Door;
use super::library::Library;
use super::link::{Libfabric, is_over_ip};
use super::mr_table::{MrTable, Powers};
use super::note::Note;
use super::offer::Offer;
use super::port::Port;
use super::signals::{Sigpipe, keeping_signal_handlers};
use super::transfers::Transfers;
use super::way::Way;

const MESSAGES: u64 = FI_MSG | FI_SEND | FI_RECV;
const READS: u64 = FI_RMA | FI_READ | FI_REMOTE_READ;
const WRITES: u64 = FI_WRITE | FI_REMOTE_WRITE;

/// It is not taken from the spec, since safe code can make one that names any file.
const LIBRARY: &str = "libfabric.so.1";

/// Says which of libfabric's providers may use RMA.
///
/// # Safety
///
/// A provider that answers a read by copying in user space may do so after the memory has been
/// freed. `allows` must be false for those. `closes_at_once` must be false for any that could still
/// write to memory once its MR has been closed.
pub unsafe trait SafeReads {
    /// Whether the provider that libfabric knows by this name may read.
    fn allows(provider: &str) -> bool;

    /// Whether closing an MR there ends every access to it, begun or not. It may then also write.
    fn closes_at_once(_provider: &str) -> bool {
        false
    }
}

/// The providers whose built-in specs have a `max_copy`. No other spec can turn RMA on.
#[derive(Debug)]
pub struct KnownProviders;

// SAFETY: a NIC answers the reads of those. To close an MR, `efa` deregisters it, and `cxi` unlinks
// and invalidates its list entry, since we choose the key.
unsafe impl SafeReads for KnownProviders {
    fn allows(provider: &str) -> bool {
        let builtin = PROVIDERS
            .iter()
            .find(|spec| spec.name == provider && spec.select.library == Some(LIBRARY));
        builtin.is_some_and(|spec| spec.limit("max_copy") > Some(0))
    }

    fn closes_at_once(provider: &str) -> bool {
        matches!(provider, "efa" | "cxi")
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
        let lacks_fd = self.setup.sleeps && self.bounce.port.wait_fd().is_none();
        let missing = [
            (lacks_fd, Caps::WAIT_FD),
            (
                !matches!(&self.way, Way::Rma(it, _) if it.powers.writes),
                Caps::RMA,
            ),
            (self.domain.offer.uses_sockets(), Caps::KERNEL_BYPASS),
        ];
        Caps::from_iter(
            missing
                .into_iter()
                .filter_map(|(is_missing, cap)| is_missing.then_some(cap)),
        )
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
        let side_at = at.map(|mut at| {
            at.set_port(0);
            at
        });
        let mut caps = MESSAGES;
        let mut side_offer = |is_wanted: bool, more| {
            let offer =
                is_wanted.then(|| Offer::find(library, setup, MESSAGES | more, side_at).ok())??;
            caps |= more;
            Some(offer)
        };
        let (max_read, max_body) = (limit("max_copy")?, spec.limit("max_body").unwrap_or(0));
        let closes_at_once = R::closes_at_once(spec.name);
        let rma = READS | if closes_at_once { WRITES } else { 0 };
        let for_reads = side_offer(max_read > 0 && R::allows(spec.name), rma);
        let for_bodies = side_offer(max_body > 0, FI_TAGGED);
        let domain = Domain::open(Offer::find(library, setup, caps, at)?)?;
        let room = domain.max_message.saturating_sub(HEADER);
        let max_frame = limit("max_frame")?.min(room);
        if max_frame < MIN_BODY {
            return Err(OpenError(format!("its messages hold only {room} bytes")));
        }

        let wants_fd = setup.sleeps && spec.caps.contains(Caps::WAIT_FD);
        // SAFETY: all of these belong to this domain, which is declared, and so dropped, last.
        let (bounce, way) = unsafe {
            let port = Port::open(&domain, domain.offer.info, wants_fd)?;
            let bounce = BounceBuffers::new(&domain, port, spec, max_frame)?;
            // An emulated transfer is a copy by this process, which could outlast the memory.
            let is_native = |caps, emulation| {
                domain.caps & caps == caps && (spec.name != "efa" || bounce.port.denies(emulation))
            };
            let powers = Powers {
                closes_at_once,
                writes: closes_at_once && is_native(WRITES, FI_OPT_EFA_EMULATED_WRITE),
            };
            let for_reads = for_reads.filter(|_| is_native(READS, FI_OPT_EFA_EMULATED_READ));
            let way = match (for_reads, for_bodies) {
                (Some(offer), _) => Way::Rma(
                    Transfers::new(offer, powers)?,
                    MrTable::new(&domain, &bounce.port, powers)?,
                ),
                (None, Some(offer)) if max_frame >= size_of::<Note>() => {
                    Way::Tagged(Bodies::new(offer)?)
                }
                _ => Way::Packets,
            };
            (bounce, way)
        };

        let door = Door::open(setup)?;
        let name = Vec::from_iter(
            door.place
                .into_iter()
                .flatten()
                .chain(bounce.port.name(&domain)?),
        );
        if name.len() > Address::MAX_IFACE_ADDRESS {
            let (len, most) = (name.len(), Address::MAX_IFACE_ADDRESS);
            return Err(OpenError(format!(
                "its address takes {len} bytes, and ours holds {most}"
            )));
        }
        let max_copy = if matches!(way, Way::Tagged(_)) {
            max_body
        } else {
            max_read
        };
        let route = Route {
            reaches_gpu: false,
            has_late_writes: false,
            spec,
            device: setup.device.name.clone(),
            mode: way.describe(),
            max_frame,
            max_stream_frame: max_frame,
            max_eager: limit("max_eager")?,
            max_copy: max_copy.min(domain.max_message),
        };
        Ok(Self {
            sigpipe: Sigpipe::new(domain.offer.is_psm3_over_tcp()),
            closing: None,
            way,
            bounce,
            domain,
            door,
            route,
            name,
            setup: setup.clone(),
            chores: Default::default(),
            reads: Default::default(),
        })
    }
}
