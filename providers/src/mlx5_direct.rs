//! ConnectX-4 and later, on the NIC's own rings.
//!
//! It is `verbs` with another data path: libmlx5 makes the queues, and is then never called to
//! post or poll on them. The two providers talk to each other.

#[doc(hidden)]
pub mod abi;
mod receive;
mod send;

/// What `specs/mlx5-direct.toml` generates.
pub mod spec {
    tautline_hw::provider!(builtin = "mlx5-direct");
}

use std::io;

use tautline_transport::{Frame, OpenError, Spec};

use self::abi::{Mlx5dv, ThreadDomain};
use self::receive::{CompletionRing, ReceiveList};
use self::send::BlueFlame;
#[doc(hidden)]
pub use self::send::SendRing;
use crate::rdma::{QueuePair, Sge};
use crate::verbs::{Completion, Connected, Purpose, Queues, Request, Shared};

/// The `mlx5-direct` provider.
pub type Mlx5Direct = Connected<Mlx5Rings>;

/// The rings of a ConnectX.
#[derive(Debug)]
pub struct Mlx5Rings {
    completions: CompletionRing,
    receives: ReceiveList,
    blue_flame: BlueFlame,
    library: &'static Mlx5dv,
    domain: ThreadDomain,
    shared: Shared,
}

// SAFETY: completions are read from the device's ring, after its owner bit.
unsafe impl Queues for Mlx5Rings {
    const SPEC: &'static Spec = &spec::SPEC;

    type Sender = SendRing;

    fn open(shared: Shared) -> Result<Self, OpenError> {
        let library = Mlx5dv::get()?;
        let attach = || -> io::Result<_> {
            if shared.receives.is_none() {
                return Err(io::Error::other("it has no shared receive queue"));
            }
            let (completions, receives) = library.shared_rings(&shared)?;
            // SAFETY: `shared` keeps the queues, which are new, for as long as their rings.
            unsafe {
                Ok((
                    CompletionRing::new(completions)?,
                    ReceiveList::new(receives, &shared.buffers, shared.receive_buffers as u16)?,
                    ThreadDomain::new(&shared.nic)?,
                ))
            }
        };
        let (completions, receives, domain) = attach().map_err(|error| {
            OpenError(format!(
                "attaching to the rings of {}: {error}; use the provider verbs",
                shared.nic.name
            ))
        })?;
        Ok(Self {
            completions,
            receives,
            blue_flame: BlueFlame::default(),
            library,
            domain,
            shared,
        })
    }

    #[inline(always)]
    fn shared(&self) -> &Shared {
        &self.shared
    }

    unsafe fn create(&mut self, purpose: Purpose) -> io::Result<(QueuePair, SendRing, usize)> {
        let wanted = self.shared.wanted(purpose);
        // SAFETY: the caller drops the queue pair before the domain and the shared queues.
        let (pair, rings) = unsafe { self.library.queue_pair(&self.shared, &self.domain, wanted) }?;
        // SAFETY: the queue pair is new, and the caller uses the sender only while it lives.
        let sender = unsafe { SendRing::new(&rings, pair.number(), wanted.cap) }?;
        self.blue_flame.attach(&rings)?;
        Ok((pair, sender, wanted.cap.max_inline_data as usize))
    }

    #[inline(always)]
    unsafe fn send_inline(
        &mut self,
        to: &mut SendRing,
        immediate: [u8; 4],
        frame: Frame<'_>,
        is_signalled: bool,
        more: bool,
    ) -> io::Result<()> {
        // SAFETY: the caller has counted room, and `create` attached the register to this ring.
        unsafe { to.send_inline(&mut self.blue_flame, immediate, frame, is_signalled, more) };
        Ok(())
    }

    #[inline(always)]
    unsafe fn post(
        &mut self,
        to: &mut SendRing,
        request: Request,
        local: Sge,
        more: bool,
    ) -> io::Result<()> {
        // SAFETY: as above, and the caller vouches for the memory.
        unsafe { to.post(&mut self.blue_flame, request, local, more) };
        Ok(())
    }

    #[inline]
    fn ring(&mut self, to: &mut SendRing) {
        // SAFETY: `create` attached the register to this ring.
        unsafe { to.ring(&mut self.blue_flame) };
    }

    #[inline(always)]
    fn is_ready(&mut self) -> bool {
        self.completions.is_ready()
    }

    #[inline(always)]
    fn take(&mut self) -> Option<Completion<'_>> {
        self.completions.take(&self.shared.buffers)
    }

    #[inline(always)]
    unsafe fn recycle(&mut self, buffer: u16) {
        // SAFETY: the caller has finished with it.
        unsafe { self.receives.append(buffer) };
    }

    fn arm(&mut self) -> bool {
        self.completions.arm();
        true
    }

    fn note_event(&mut self) {
        self.completions.note_event();
    }
}
