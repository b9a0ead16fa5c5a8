//! Windows onto GPU memory, and the way that such memory takes.

#![forbid(unsafe_code)]

use tautline_transport::{Access, Transport};

use super::{Endpoint, Key, Route};
use crate::cuda::DeviceBuffer;
use crate::engine::View;
use crate::{Custodian, Error, Peer, Result};

impl<T: Transport> Endpoint<T> {
    /// As [`Endpoint::register`], for GPU memory. It takes puts and gets, and no atomics. The window
    /// opens at once, so the kernels that fill it must have finished before a peer is told the key.
    pub fn register_device(&mut self, buffer: &DeviceBuffer, access: Access) -> Key {
        loop {
            let key = Key::from(tautline_transport::random());
            if self.register_device_as(key, buffer, access, None).is_ok() || self.enter().is_err() {
                return key;
            }
        }
    }

    /// As [`Endpoint::register_device`], under a key of the caller's choice. Peers never reach a window
    /// that has a custodian directly.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the key is in use.
    pub fn register_device_as(
        &mut self,
        key: Key,
        buffer: &DeviceBuffer,
        access: Access,
        custodian: Option<Box<dyn Custodian>>,
    ) -> Result<()> {
        let mut worker = self.enter()?;
        if !worker.open_window(key.into(), View::EMPTY, access, None) {
            return Err(Error::KEY_IN_USE);
        }
        worker.engine.place_window(key.into(), buffer);
        worker.engine.set_custodian(key.into(), custodian);
        Ok(())
    }

    /// As [`Endpoint::route`], with [`Route::device_path`] for this buffer. It knows of what stands in
    /// the way at this end, and of the last failure to map the peer's memory.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::route`].
    pub fn device_route(&mut self, peer: Peer, buffer: &DeviceBuffer) -> Result<Route> {
        let mut route = self.route(peer)?;
        route.device_path = Some(self.enter()?.engine.device_path(peer.id(), buffer));
        Ok(route)
    }
}
