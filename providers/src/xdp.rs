//! UDP over AF_XDP rings. On the wire it is the `udp` provider.
//!
//! A kernel socket holds the port, and carries whatever the rings cannot: peers on this host,
//! packets to a next hop that is not yet resolved, IP fragments and ICMP errors.

mod bypass;
mod ethtool;
mod headers;
mod program;
mod queue;
mod tables;

tautline_transport::driver!(Xdp, builtin = "xdp");

use std::cell::Cell;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, Datagram, Header};
use tautline_transport::{
    Address, Arm, Busy, Caps, Described, Driver, Link, Loss, OpenError, Route, Setup, Started, Wait,
};

use self::bypass::Bypass;
use self::tables::{Mac, NextHop};
use crate::udp::{self, Udp};

/// The kernel's socket, if it has been quiet, is read on one poll in this many.
const QUIET_POLLS: u32 = 4096;
/// In copy mode, the rest of a batch with more long packets goes through the kernel's socket.
const MAX_UNTRAINED: usize = 2;
/// The kernel's tables are read again on one refresh in this many.
const REFRESHES: u8 = 5;

/// The way to a peer.
#[derive(Debug)]
#[doc(hidden)]
pub struct Path {
    kernel: udp::Path,
    /// False if the kernel routes it by another interface.
    is_on_device: bool,
    /// Unset while the kernel is to carry packets, which makes it resolve or confirm the hop.
    next_hop: Cell<Option<Mac>>,
    /// Packets sent since then.
    detours: Cell<u32>,
    refreshes: u8,
}

impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        self.kernel == other.kernel
    }
}

impl From<udp::Path> for Path {
    fn from(kernel: udp::Path) -> Self {
        Self {
            kernel,
            is_on_device: false,
            next_hop: Cell::new(None),
            detours: Cell::new(0),
            refreshes: 0,
        }
    }
}

/// Passes on what the kernel's socket reports.
struct FromKernel<'a, A>(&'a mut A);

impl<A: Arrivals<Path>> Arrivals<udp::Path> for FromKernel<'_, A> {
    #[inline]
    fn packet(
        &mut self,
        header: &Header,
        body: SourceBuf<'_>,
        origin: impl FnOnce() -> Option<udp::Path>,
    ) {
        self.0.packet(header, body, || origin().map(Path::from));
    }

    fn bounced(&mut self, path: &udp::Path, header: Option<&Header>, loss: Loss) {
        self.0.bounced(&Path::from(*path), header, loss);
    }

    fn rejected(&mut self) {
        self.0.rejected();
    }

    fn finished(&mut self, token: u64, outcome: Started) {
        self.0.finished(token, outcome);
    }
}

/// The `xdp` provider.
#[derive(Debug)]
pub struct Xdp {
    /// `None` if another endpoint has the interface.
    bypass: Option<Bypass>,
    kernel: Udp,
    /// Those since the last flush.
    long_packets: usize,
}

impl Xdp {
    /// Reads a path from the kernel's tables. A hop that the kernel doubts is left unset.
    fn look_up(&mut self, path: &mut Path) {
        let bypass = self.bypass.as_mut();
        let hop = bypass.map_or(NextHop::Elsewhere, |bypass| bypass.next_hop(path.kernel.to));
        path.is_on_device = hop != NextHop::Elsewhere;
        path.detours.set(0);
        path.next_hop.set(match hop {
            NextHop::Known(mac) => Some(mac),
            _ => None,
        });
    }

    #[cold]
    fn detour(&mut self, path: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        let Some(bypass) = self.bypass.as_mut().filter(|_| path.is_on_device) else {
            return self.kernel.send(&path.kernel, header, body);
        };
        bypass.flush();
        self.kernel.send(&path.kernel, header, body)?;
        self.kernel.flush();
        path.detours.set(path.detours.get().wrapping_add(1));
        if path.next_hop.get().is_none()
            && path.detours.get().is_power_of_two()
            && let NextHop::Known(mac) = bypass.next_hop(path.kernel.to)
        {
            path.next_hop.set(Some(mac));
        }
        Ok(())
    }
}

impl Datagram for Xdp {
    const LINK: Link = spec::SPEC.link;
    type Path = Path;

    fn reaches(&self, address: &Address) -> bool {
        self.kernel.reaches(address)
    }

    fn resolve(&mut self, address: &Address) -> Result<Path, Loss> {
        let mut path = Path::from(self.kernel.resolve(address)?);
        self.look_up(&mut path);
        Ok(path)
    }

    fn route(&self, path: &Path) -> Route {
        let route = self.kernel.route(&path.kernel);
        let mode = match &self.bypass {
            Some(bypass) if path.is_on_device => {
                return Route {
                    mode: bypass.mode(),
                    max_frame: route.max_frame.min(bypass.max_body),
                    ..Route::new(Self::SPEC, route.device)
                };
            }
            Some(_) => "instead of xdp: the route does not leave by its interface",
            None => "instead of xdp: another endpoint has the interface",
        };
        Route { mode, ..route }
    }

    #[inline]
    fn send(&mut self, to: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        if let (Some(bypass), Some(mac)) = (&mut self.bypass, to.next_hop.get())
            && let fits = to.kernel.fits.min(bypass.max_body)
            && body.len() <= fits
        {
            // In copy mode the kernel builds a packet for each frame, and its socket one for a train.
            let is_long = body.len() > fits / 2;
            self.long_packets += usize::from(is_long);
            if self.long_packets > MAX_UNTRAINED && !bypass.is_zero_copy() {
                bypass.flush();
                return self.kernel.send(&to.kernel, header, body);
            }
            return bypass.send((mac, to.kernel.to), fits, header, body);
        }
        self.detour(to, header, body)
    }

    #[inline]
    fn flush(&mut self) {
        self.long_packets = 0;
        if let Some(bypass) = &mut self.bypass {
            bypass.flush();
        }
        self.kernel.flush();
    }

    #[inline]
    fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let Some(bypass) = &mut self.bypass else {
            return self.kernel.poll(&mut FromKernel(arrivals));
        };
        let arrivals = &mut FromKernel(arrivals);
        self.kernel.poll_lazily(QUIET_POLLS, arrivals) | bypass.poll(arrivals)
    }

    fn tick(&mut self, now: Duration, arrivals: &mut impl Arrivals<Path>) {
        self.kernel.tick(now, &mut FromKernel(arrivals));
        if let Some(bypass) = &mut self.bypass {
            bypass.tick();
        }
    }

    fn refresh(&mut self, path: &mut Path) -> Option<usize> {
        path.refreshes = (path.refreshes + 1) % REFRESHES;
        if path.refreshes == 0 {
            self.look_up(path);
        }
        self.kernel.refresh(&mut path.kernel)
    }
}

impl Driver for Xdp {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let kernel = Udp::open(setup)?;
        let name = setup.device.netdev.as_ref().unwrap_or(&setup.device.name);
        let bypass = Bypass::open(name, kernel.bound)?;
        if bypass.is_none() {
            tracing::warn!("another endpoint has xdp on {name}, so this one uses udp");
        }
        Ok(Self {
            bypass,
            kernel,
            long_packets: 0,
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        self.kernel.iface_address()
    }

    fn missing_caps(&self) -> Caps {
        Caps::from_iter(self.bypass.is_none().then_some(Caps::KERNEL_BYPASS))
    }
}

impl Wait for Xdp {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        let queues = self.bypass.iter().flat_map(Bypass::sockets);
        queues.chain(self.kernel.wait_fds()).collect()
    }

    fn arm(&mut self) -> Arm {
        let rings = self.bypass.as_mut().map_or(Arm::Sleep(None), Bypass::arm);
        rings.and(self.kernel.arm())
    }

    fn disarm(&mut self) {
        self.kernel.disarm();
    }
}
