//! Choosing how GPU memory reaches a peer.

#![forbid(unsafe_code)]

use tautline_cuda::{DeviceBuffer, ipc};
use tautline_transport::{PeerId, RemoteKey, Transport};

use super::memory::DeviceWindow;
use crate::cuda::DevicePath;
use crate::engine::memory::View;
use crate::engine::state::State;
use crate::engine::{Engine, OWN};

const ELSEWHERE: &str = "the peer is on another host or in another network namespace, and the \
                         provider has no RDMA to a GPU; that needs verbs, mlx5-direct or efa-direct";

/// A way for the bytes, or why there is none but staging.
pub(super) enum Way {
    Ipc,
    Link,
    Staged(&'static str),
}

impl State {
    pub(super) fn is_on_this_host(&mut self, peer: PeerId) -> bool {
        self.peers.at(peer).address.identity().host == self.peers.own_address().identity().host
    }
}

impl<T: Transport> Engine<T> {
    /// Whether the link to a peer can be given a buffer's addresses.
    pub(in crate::engine) fn link_takes(
        &mut self,
        peer: PeerId,
        buffer: &DeviceBuffer,
    ) -> Result<(), &'static str> {
        let with = self.state.peers.connection(peer).filter(|_| peer != OWN);
        let ask = || self.link.route(peer).reaches_gpu;
        match with.is_some_and(|with| *with.gpu.link_reaches.get_or_insert_with(ask)) {
            true => buffer.list_for_links(),
            false => Err(ELSEWHERE),
        }
    }

    /// The way by which a peer reaches a buffer of ours.
    pub(super) fn way_to(&mut self, peer: PeerId, buffer: &DeviceBuffer) -> Way {
        let no_ipc = self
            .state
            .is_on_this_host(peer)
            .then(|| ipc::why_not(buffer));
        if no_ipc == Some(None) {
            return Way::Ipc;
        }
        match self.link_takes(peer, buffer) {
            Ok(()) => Way::Link,
            Err(why) => Way::Staged(no_ipc.flatten().unwrap_or(why)),
        }
    }

    pub fn device_path(&mut self, peer: PeerId, buffer: &DeviceBuffer) -> DevicePath {
        let refusal = self
            .state
            .peers
            .connection(peer)
            .and_then(|with| with.gpu.refusal.clone());
        match (self.way_to(peer, buffer), refusal) {
            (Way::Staged(why), _) => DevicePath::Staged(why.into()),
            (_, Some(why)) => DevicePath::Staged(why),
            (Way::Ipc, None) => DevicePath::Ipc,
            (Way::Link, None) => buffer
                .nic_refusal()
                .map_or(DevicePath::DmaBuf, |why| DevicePath::Staged(why.into())),
        }
    }

    /// Makes a window that was opened with no bytes one onto a GPU.
    pub fn place_window(&mut self, key: u64, buffer: &DeviceBuffer) {
        if let Some(window) = self
            .state
            .windows
            .0
            .get_mut(&key)
            .filter(|_| !buffer.is_empty())
        {
            let (buffer, grant) = (buffer.clone(), None);
            window.device = Some(Box::new(DeviceWindow { buffer, grant }));
        }
    }

    /// How a peer can reach a window on a GPU by itself, if it can.
    pub(in crate::engine) fn open_device_window(
        &mut self,
        to: PeerId,
        key: u64,
    ) -> Option<RemoteKey> {
        let buffer = self
            .state
            .windows
            .0
            .get(&key)?
            .device
            .as_ref()?
            .buffer
            .clone();
        let way = self.way_to(to, &buffer);
        let (window, gpus) = (self.state.windows.0.get_mut(&key)?, &mut self.state.gpus);
        match way {
            Way::Ipc => {
                let grant = &mut window.device.as_mut()?.grant;
                if grant.is_none() {
                    *grant = ipc::grant(&buffer)
                        .inspect_err(|why| gpus.warn_of_staging(&why.0))
                        .ok();
                }
                Some(grant.as_ref()?.key())
            }
            Way::Link => window.open_to(&mut self.link, to, View::on_device(&buffer)),
            Way::Staged(why) => {
                gpus.warn_of_staging(why);
                None
            }
        }
    }
}
