//! A host's attachment to the simulated network.

use std::os::fd::BorrowedFd;

use tautline::providers::udp::spec::{SPEC, limits};
use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, Datagram, Header};
use tautline_transport::{Address, Arm, Busy, Driver, Frame, Link, Loss, OpenError, Route, Setup};

use super::network::World;

const POLL_BATCH: usize = 64;
/// In packets, so that short packets reach every protocol with short messages.
const STREAM_FRAME: usize = 8;
const EAGER: usize = 24;

/// A simulated link that makes the given promises.
pub struct Wire<const RELIABLE: bool, const CHECKED: bool> {
    world: World,
    host: u32,
    life: u32,
}

impl<const RELIABLE: bool, const CHECKED: bool> Wire<RELIABLE, CHECKED> {
    pub(super) fn new(world: World, host: u32, life: u32) -> Self {
        Self { world, host, life }
    }
}

tautline_transport::no_rma!(Wire<RELIABLE, CHECKED> where const RELIABLE: bool, const CHECKED: bool);

impl<const RELIABLE: bool, const CHECKED: bool> Datagram for Wire<RELIABLE, CHECKED> {
    const LINK: Link = Link {
        reliable: RELIABLE,
        ordered: false,
        checked: CHECKED,
    };
    type Path = u32;

    fn reaches(&self, address: &Address) -> bool {
        address.iface_address(SPEC.wire_id).is_some()
    }

    fn resolve(&mut self, address: &Address) -> Result<u32, Loss> {
        let host = address
            .iface_address(SPEC.wire_id)
            .and_then(<[u8]>::first_chunk);
        let host = host.ok_or_else(|| Loss::misbehaved("a malformed address"))?;
        Ok(u32::from_le_bytes(*host))
    }

    fn route(&self, _path: &u32) -> Route {
        // Cables from 100 on have half the MTU, so that a frame may not fit the path that it moves to.
        let max_frame = self.world.network().conditions.max_body;
        let max_frame = if self.host < 100 {
            max_frame
        } else {
            (max_frame / 2).max(Frame::MIN_CAPACITY)
        };
        Route {
            spec: &SPEC,
            device: format!("cable{}", self.host),
            mode: "",
            max_frame,
            max_stream_frame: STREAM_FRAME * max_frame,
            max_eager: (EAGER * max_frame).min(limits::MAX_EAGER),
            max_copy: 0,
            has_late_writes: false,
            reaches_gpu: false,
        }
    }

    fn send(&mut self, to: &u32, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        let network = &mut *self.world.network();
        if network.happens(network.conditions.refusal) {
            return Err(Busy);
        }
        assert!(body.len() <= network.conditions.max_body);
        if network.is_alive(self.host, self.life) {
            let mut bytes = header.to_vec();
            body.append_to(&mut bytes);
            network.carry((self.host, *to), bytes, Self::LINK);
        }
        Ok(())
    }

    fn poll(&mut self, arrivals: &mut impl Arrivals<u32>) -> bool {
        if !self.world.network().is_alive(self.host, self.life) {
            return false;
        }
        let mut moved = false;
        for packet in
            std::iter::from_fn(|| self.world.network().collect(self.host)).take(POLL_BATCH)
        {
            moved = true;
            match packet.bytes.split_first_chunk() {
                Some((header, _)) if packet.is_bounce => {
                    arrivals.bounced(&packet.from, Some(header), Loss::exited());
                }
                Some((header, body)) => arrivals.packet(header, body.into(), || Some(packet.from)),
                None => arrivals.rejected(),
            }
        }
        moved
    }
}

impl<const RELIABLE: bool, const CHECKED: bool> Driver for Wire<RELIABLE, CHECKED> {
    fn open(_setup: &Setup) -> Result<Self, OpenError> {
        Err(OpenError("only `World::start` opens this link".into()))
    }

    fn iface_address(&self) -> Vec<u8> {
        self.host.to_le_bytes().into()
    }
}

impl<const RELIABLE: bool, const CHECKED: bool> tautline_transport::Wait
    for Wire<RELIABLE, CHECKED>
{
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn arm(&mut self) -> Arm {
        Arm::Ready
    }
}
