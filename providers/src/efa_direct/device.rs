//! An open EFA, and what its generation can do.

use std::io;
use std::sync::Arc;

use tautline_transport::{Device, OpenError};

use super::abi::*;
use super::spec::limits;
use crate::rdma::abi::*;
use crate::rdma::{AddressHandle, CompletionQueue, Nic, Port, QueuePair, check};

/// The first EFA, which splits a completion queue in a way that libefa does not expose.
const FIRST_GENERATION: u32 = 0xefa0;

/// An open EFA.
#[derive(Debug)]
pub struct Efa {
    /// The device, as verbs knows it.
    pub(super) nic: Arc<Nic>,
    /// Its limits and capabilities.
    pub(super) features: efadv_device_attr,
    pub(super) library: &'static Efadv,
}

impl Efa {
    /// Opens the device.
    ///
    /// # Errors
    ///
    /// If rdma-core is missing or too old, or the device is not a suitable EFA.
    pub fn open(device: &Device) -> Result<Self, OpenError> {
        let library = Efadv::get()?;
        let nic = Nic::open(device)?;
        if nic.limits.vendor_part_id == FIRST_GENERATION {
            return Err(OpenError(format!(
                "{device} is a first-generation EFA, whose rings are not exposed; use the provider efa"
            )));
        }
        let mut features = efadv_device_attr::default();
        // SAFETY: the context is open, and the structure is as long as the call is told.
        check(unsafe {
            (library.efadv_query_device)(
                nic.context(),
                &mut features,
                size_of_val(&features) as u32,
            )
        })
        .map_err(|error| OpenError::os(&format!("querying {device}"), error))?;
        Ok(Self {
            nic,
            features,
            library,
        })
    }

    /// The device, as verbs knows it.
    pub fn nic(&self) -> &Arc<Nic> {
        &self.nic
    }

    /// Whether the device has one of the `EFADV_DEVICE_ATTR_CAPS`.
    pub fn has(&self, capability: u32) -> bool {
        self.features.device_caps & capability != 0
    }

    /// An address handle for the EFA with this GID, and its number.
    ///
    /// # Errors
    ///
    /// If the device knows no way there, or has no more handles.
    pub fn address_handle(&self, gid: [u8; 16]) -> io::Result<(AddressHandle, u16)> {
        let handle = AddressHandle::new(&self.nic, Port { gid, lid: 0 })?;
        let mut details = efadv_ah_attr::default();
        // SAFETY: the handle is alive, and the structure is as long as the call is told.
        check(unsafe {
            (self.library.efadv_query_ah)(handle.raw(), &mut details, size_of_val(&details) as u32)
        })?;
        Ok((handle, details.ahn))
    }

    /// An SRD queue pair that is ready, and takes packets that show `qkey`.
    pub(super) fn queue_pair(
        &self,
        completions: &Arc<CompletionQueue>,
        cap: ibv_qp_cap,
        qkey: u32,
    ) -> io::Result<QueuePair> {
        let (send_cq, recv_cq) = (completions.raw(), completions.raw());
        let mut wanted = ibv_qp_init_attr {
            send_cq,
            recv_cq,
            cap,
            qp_type: IBV_QPT_DRIVER,
            ..Default::default()
        }
        .extended(self.nic.domain());
        let mut options = efadv_qp_init_attr {
            driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD,
            ..Default::default()
        };
        // SAFETY: the domain and the completion queue live on through `completions`.
        let pair = unsafe {
            let raw = (self.library.efadv_create_qp_ex)(
                self.nic.context(),
                &mut wanted,
                &mut options,
                size_of_val(&options) as u32,
            );
            QueuePair::adopt(raw, completions)
        }?;
        // Left alone, the device would try for ever, and a stopped peer would keep its requests.
        pair.start_datagrams(
            qkey,
            self.has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY)
                .then_some(limits::RNR_RETRIES as u8),
        )?;
        Ok(pair)
    }
}
