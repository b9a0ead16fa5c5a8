//! Opening a provider of libfabric's, with RMA if it can serve that.

use tautline_libfabric::{
    FI_MSG, FI_OPT_EFA_EMULATED_READ, FI_READ, FI_RECV, FI_REMOTE_READ, FI_RMA, FI_SEND,
};
use tautline_transport::{Address, Caps, Driver, Frame, OpenError, Route, Setup};

use super::beacon::Beacon;
use super::domain::Domain;
use super::ledger::Ledger;
use super::library::Library;
use super::mail::Mail;
use super::offer::Offer;
use super::peers::Peers;
use super::port::Port;
use super::reader::Reader;
use super::signals::keeping_signal_handlers;
use super::wire::Header;
use super::{Bridge, NAPS, is_over_ip};

const MESSAGES: u64 = FI_MSG | FI_SEND | FI_RECV;
const READS: u64 = FI_RMA | FI_READ | FI_REMOTE_READ;

impl Driver for Bridge {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        keeping_signal_handlers(|| {
            let library = Library::get(setup.spec.select.library.unwrap_or("libfabric.so.1"))?;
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

    fn locator(&self) -> Vec<u8> {
        self.name.clone()
    }

    fn lacks(&self) -> Option<Caps> {
        let is_missing = self.peers.setup.sleeps && self.mail.port.wait_fd().is_none();
        is_missing.then_some(Caps::WAIT_FD)
    }
}

impl Bridge {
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
        let for_reader = (limit("max_copy")? > 0)
            .then(|| Offer::find(library, setup, MESSAGES | READS, reader_at).ok())
            .flatten();
        let caps = MESSAGES | for_reader.as_ref().map_or(0, |_| READS);
        let domain = Domain::open(Offer::find(library, setup, caps, at)?)?;
        let room = domain.max_message.saturating_sub(size_of::<Header>());
        let max_frame = limit("max_frame")?.min(room);
        if max_frame < Frame::MIN_CAPACITY {
            return Err(OpenError(format!("its messages hold only {room} bytes")));
        }

        let wants_fd = setup.sleeps && spec.caps.contains(Caps::WAIT_FD);
        // SAFETY: all of these belong to this domain, which is declared, and so dropped, last.
        let (mail, rma) = unsafe {
            let port = Port::open(&domain, domain.offer.info, wants_fd)?;
            let mail = Mail::new(&domain, port, max_frame)?;
            // An emulated read is a copy by this process, which could outlast the memory.
            let is_native = spec.name != "efa" || mail.port.denies(FI_OPT_EFA_EMULATED_READ);
            let rma = match for_reader.filter(|_| is_native && domain.caps & READS == READS) {
                Some(offer) => Some((Reader::new(offer)?, Ledger::new(&domain, &mail.port)?)),
                None => None,
            };
            (mail, rma)
        };

        let name = mail.port.name(&domain)?;
        let own = Address::new(setup.identity).with_link(spec.wire_id, &name);
        let own = own.filter(|_| name.len() <= Address::MAX_LOCATOR);
        let own = own.ok_or_else(|| {
            let (len, most) = (name.len(), Address::MAX_LOCATOR);
            OpenError(format!(
                "its address takes {len} bytes, and ours holds {most}"
            ))
        })?;
        let beacon = Beacon::light(setup.identity);
        let beacon = beacon.map_err(|error| OpenError::os("binding a Unix socket", error))?;
        let ledger = rma.as_ref().map(|(_, ledger)| ledger.key());
        let route = Route {
            spec,
            device: setup.device.name.clone(),
            mode: rma.as_ref().map_or("messages", |_| "messages and RMA"),
            max_frame,
            max_stream_frame: max_frame,
            max_eager: limit("max_eager")?,
            max_copy: limit("max_copy")?.min(domain.max_message),
        };
        Ok(Self {
            peers: Peers::new(setup, beacon, own, ledger.unwrap_or_default()),
            rma,
            mail,
            domain,
            completions: Vec::new(),
            route,
            name,
            is_unflushed: false,
            nap: NAPS[0],
            last_watch: None,
        })
    }
}
