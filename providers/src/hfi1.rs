//! Omni-Path 100, on a send and a receive context of the NIC.
//!
//! The processor writes each packet into the NIC, and the NIC writes arrivals into host memory. The
//! kernel takes part only in attaching, sleeping and restarting a context that has halted.

mod context;
mod packet;
mod port;
mod receiver;
mod sender;

tautline_transport::driver!(Hfi1, builtin = "hfi1-direct");

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, Datagram, Header, MIN_BODY};
use tautline_transport::{
    Address, Arm, Busy, Driver, Link, Loss, LossKind, OpenError, Route, Setup, Wait,
};
use zerocopy::{FromBytes, IntoBytes};

use self::context::Context;
use self::packet::BLOCK;
pub use self::packet::Path;
use self::port::Port;
use self::receiver::Receiver;
use self::sender::Sender;
use self::spec::{IfaceAddress, SPEC, limits};

/// The `hfi1-direct` provider.
pub struct Hfi1 {
    sender: Sender,
    receiver: Receiver,
    // The two above point into its mappings.
    context: Context,
    port: Port,
    iface_address: IfaceAddress,
    /// Why nothing can be sent any more.
    failure: Option<String>,
    /// Paths that have yet to be told of the failure.
    stranded: Vec<Path>,
}

impl Hfi1 {
    /// Acts on what the chip and the kernel report. The reliability layer resends what was lost.
    fn recover(&mut self) -> Result<(), OpenError> {
        let name = self.port.name();
        if self.context.has_failed() {
            let remedy = "see the kernel's log, and reload the hfi1 module";
            return Err(OpenError(format!(
                "{name} has had a fatal hardware error; {remedy}"
            )));
        }
        let mut events = self.context.events();
        if !self.sender.is_halted() && events == Default::default() {
            return Ok(());
        }
        if self.sender.is_halted() || events.frozen() {
            tracing::warn!(device = name, ?events, "restarting a halted context");
            if !self.context.reset()? {
                return Ok(());
            }
            // The reset also deals with a freeze that began while it waited.
            events = self.context.events();
            // SAFETY: the reset has emptied the send context, and after a freeze the other too.
            unsafe {
                self.sender.restart(&self.context)?;
                if events.frozen() {
                    self.receiver = Receiver::new(&self.context)?;
                }
            }
        }
        self.context.acknowledge(events)?;
        // A port that has been down comes back with the subnet manager's new choices.
        if let Ok(settings) = self.port.settings() {
            if settings.lid != self.iface_address.lid() {
                return Err(OpenError(format!(
                    "the subnet manager changed the LID of {name} from {} to {}, so this \
                     endpoint's address is void; open a new endpoint",
                    self.iface_address.lid(),
                    settings.lid
                )));
            }
            self.sender.use_lane(&settings);
        }
        Ok(())
    }
}

impl fmt::Debug for Hfi1 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hfi1").field(&self.port.name()).finish()
    }
}

impl Datagram for Hfi1 {
    const LINK: Link = SPEC.link;
    type Path = Path;

    fn reaches(&self, address: &Address) -> bool {
        address.iface_address(SPEC.wire_id).is_some()
    }

    fn resolve(&mut self, address: &Address) -> Result<Path, Loss> {
        let own = &self.iface_address;
        let other = (address.iface_address(SPEC.wire_id))
            .and_then(|bytes| IfaceAddress::read_from_bytes(bytes).ok())
            .filter(|other| other.lid() != 0 && usize::from(other.max_body()) >= MIN_BODY)
            .ok_or_else(|| Loss::misbehaved("a malformed address"))?;
        let obstacle = if other.job_key() != own.job_key() {
            "its Omni-Path job key differs; run both sides as the same user".into()
        } else if other.partition_key() != own.partition_key() {
            format!(
                "it is in partition {:#x} and this endpoint in {:#x}; ask the fabric's \
                 administrator for a common one",
                other.partition_key().0,
                own.partition_key().0
            )
        } else if let Some(failure) = &self.failure {
            failure.clone()
        } else {
            return Ok(Path {
                lid: other.lid(),
                context: other.context(),
                max_body: other.max_body().min(own.max_body()).into(),
            });
        };
        Err(Loss::new(LossKind::Unreachable, obstacle))
    }

    fn route(&self, path: &Path) -> Route {
        Route {
            max_frame: path.max_body,
            ..Route::new(&SPEC, self.port.name())
        }
    }

    #[inline(always)]
    fn send(&mut self, to: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        self.sender.send(to, header, body)
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.sender.flush();
    }

    #[inline(always)]
    fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        self.receiver.poll(arrivals)
    }

    fn tick(&mut self, _now: Duration, arrivals: &mut impl Arrivals<Path>) {
        if self.failure.is_none() {
            self.failure = self.recover().err().map(|OpenError(cause)| cause);
        }
        if let Some(failure) = &self.failure
            && !self.receiver.poll(arrivals)
        {
            for path in self.stranded.drain(..) {
                arrivals.bounced(&path, None, Loss::new(LossKind::Unreachable, failure));
            }
        }
    }

    fn refresh(&mut self, path: &mut Path) -> Option<usize> {
        if self.failure.is_some() {
            self.stranded.push(*path);
        }
        None
    }
}

impl Driver for Hfi1 {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let port = Port::new(&setup.device);
        let settings = port.settings()?;
        let context = Context::open(&port)?;
        let info = context.info();
        // With room for two packets, one is written while the other leaves.
        let by_credits = usize::from(info.credits() / 2).saturating_sub(1) * BLOCK;
        let max_body = by_credits
            .min(settings.mtu)
            .min(info.eager_size() as usize)
            .min(limits::MAX_BODY);
        if max_body < MIN_BODY {
            return Err(OpenError(format!(
                "{} allows packets of only {max_body} bytes, with {} send credits and an MTU of \
                 {}; lower the hfi1 module's num_user_contexts, or raise the MTU",
                port.name(),
                info.credits(),
                settings.mtu
            )));
        }
        let partition_key = port.partition_key()?;
        context.join(partition_key)?;
        let iface_address = IfaceAddress::new()
            .with_lid(settings.lid)
            .with_context(info.context() as u8)
            .with_job_key(context.base().job_key())
            .with_partition_key(partition_key)
            .with_max_body(max_body as u16);
        // SAFETY: the context is new, and is kept for as long as both.
        let (mut sender, receiver) = unsafe {
            (
                Sender::new(&context, &iface_address)?,
                Receiver::new(&context)?,
            )
        };
        sender.use_lane(&settings);
        Ok(Self {
            sender,
            receiver,
            context,
            port,
            iface_address,
            failure: None,
            stranded: Vec::new(),
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        self.iface_address.as_bytes().to_vec()
    }
}

impl Wait for Hfi1 {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.context.as_fd()]
    }

    fn arm(&mut self) -> Arm {
        // The kernel takes the queue for empty only if the NIC knows that all of it was read.
        self.receiver.release();
        if self.context.arm() {
            return Arm::Ready;
        }
        let nap = Duration::from_micros(limits::CREDIT_NAP_US as u64);
        Arm::Sleep(self.sender.take_starved().then_some(nap))
    }
}
