//! libfabric's fabric, domain and memory regions.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use tautline_abi::libfabric::*;
use tautline_hw::shared::{Mapping, SourceBuf};
use tautline_transport::{OpenError, memory};

use super::library::Library;
use super::offer::Offer;

/// Calls a slot of one of an object's tables, as libfabric's inline functions do.
macro_rules! call {
    ($object:expr, fid.$slot:ident($($argument:expr),*)) => {
        ((*(*$object.fid()).ops).$slot)($object.fid() $(, $argument)*)
    };
    ($object:expr, $table:ident.$slot:ident($($argument:expr),*)) => {
        ((*(*$object.0).$table).$slot)($object.0.cast() $(, $argument)*)
    };
}
pub(super) use call;

/// An open libfabric object, closed on drop. `T` starts with a `fid`.
pub(super) struct Object<T>(pub *mut T);

impl<T> Object<T> {
    /// Wraps what `open` stores through its argument.
    pub fn open(
        library: &Library,
        name: &str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self, OpenError> {
        let mut object = null_mut();
        library.check(name, open(&raw mut object))?;
        Ok(Self(object))
    }

    pub fn fid(&self) -> *mut fid {
        self.0.cast()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: it is open, and its owner has closed whatever depends on it.
        let status = unsafe { call!(self, fid.close()) };
        if status != 0 {
            let object = std::any::type_name::<T>();
            tracing::warn!(object, status, "libfabric did not close an object");
        }
    }
}

/// A provider, opened on a device. Fields drop in the order that libfabric needs.
pub(super) struct Domain {
    pub domain: Object<fid_domain>,
    pub fabric: Object<fid_fabric>,
    pub offer: Offer,
    pub caps: u64,
    pub max_message: usize,
    pub max_injected: usize,
    pub max_receives: usize,
    pub av_type: c_int,
    mr_mode: c_int,
    key_size: usize,
}

/// Registered memory.
pub(super) struct FiMr {
    object: ManuallyDrop<Object<fid_mr>>,
    is_writable: bool,
    pub descriptor: Void,
    pub key: u64,
    /// What peers call the first byte.
    pub base: u64,
}

impl Drop for FiMr {
    fn drop(&mut self) {
        // SAFETY: it is open, and is not used again.
        let status = unsafe { call!(self.object, fid.close()) };
        if status != 0 && self.is_writable {
            tracing::error!(
                status,
                "aborting: peers can write to memory that is about to be freed"
            );
            std::process::abort();
        } else if status != 0 {
            tracing::warn!(status, "libfabric did not close a memory region");
        }
    }
}

impl Domain {
    pub fn open(offer: Offer) -> Result<Self, OpenError> {
        let Offer { library, info } = offer;
        // SAFETY: `info` is an entry that libfabric returned, and each object is used while open.
        unsafe {
            let fabric = Object::open(library, "fi_fabric", |fabric| {
                (library.fabric)((*info).fabric_attr, fabric, null_mut())
            })?;
            let domain = Object::open(library, "fi_domain", |domain| {
                call!(fabric, ops.domain(info, domain, null_mut()))
            })?;
            Ok(Self {
                domain,
                fabric,
                offer,
                caps: (*info).caps,
                max_message: (*(*info).ep_attr).max_msg_size,
                max_injected: (*(*info).tx_attr).inject_size,
                max_receives: (*(*info).rx_attr).size,
                av_type: (*(*info).domain_attr).av_type,
                mr_mode: (*(*info).domain_attr).mr_mode,
                key_size: (*(*info).domain_attr).mr_key_size,
            })
        }
    }

    pub fn library(&self) -> &'static Library {
        self.offer.library
    }

    /// Registers memory for `access` through `endpoint`.
    ///
    /// # Safety
    ///
    /// The memory and this domain must outlive the region, and so must an endpoint that it binds to.
    pub unsafe fn register(
        &self,
        endpoint: &Object<fid_ep>,
        memory: SourceBuf<'_>,
        access: u64,
    ) -> Result<FiMr, OpenError> {
        let library = self.library();
        let (start, len) = (memory.as_ptr(), memory.len());
        memory::Domain::get().count_registration();
        // Some providers keep the top bits of a key for themselves.
        let key = tautline_transport::random() >> (66 - 8 * self.key_size.clamp(1, 8));
        // SAFETY: the objects are open, and the caller keeps the memory.
        unsafe {
            let region = Object::open(library, "fi_mr_reg (see `ulimit -l`)", |region| {
                let at = start.cast();
                call!(
                    self.domain,
                    mr.reg(at, len, access, 0, key, 0, region, null_mut())
                )
            })?;
            if self.binds_regions() {
                library.check("fi_mr_bind", call!(region, fid.bind(endpoint.fid(), 0)))?;
                let status = call!(region, fid.control(FI_ENABLE, null_mut()));
                library.check("fi_mr_enable", status)?;
            }
            let virtual_addresses = self.mr_mode & FI_MR_VIRT_ADDR != 0;
            Ok(FiMr {
                descriptor: (*region.0).mem_desc,
                key: (*region.0).key,
                base: if virtual_addresses { start as u64 } else { 0 },
                object: ManuallyDrop::new(region),
                is_writable: access & FI_REMOTE_WRITE != 0,
            })
        }
    }

    pub fn binds_regions(&self) -> bool {
        self.mr_mode & FI_MR_ENDPOINT != 0
    }

    /// Whether the provider needs local buffers to be registered.
    pub fn needs_local(&self) -> bool {
        self.mr_mode & FI_MR_LOCAL != 0
    }

    /// Registers a local buffer, if the provider needs that.
    ///
    /// # Safety
    ///
    /// As for [`Domain::register`].
    pub unsafe fn register_local(
        &self,
        endpoint: &Object<fid_ep>,
        memory: SourceBuf<'_>,
        access: u64,
    ) -> Result<Local, OpenError> {
        let needed = self.needs_local();
        // SAFETY: the caller's promise.
        let region = needed.then(|| unsafe { self.register(endpoint, memory, access) });
        region.transpose().map(Local)
    }
}

/// A local buffer's registration, where there has to be one.
#[derive(Default)]
pub(super) struct Local(Option<FiMr>);

impl Local {
    #[inline]
    pub fn descriptor(&self) -> Void {
        let region = self.0.as_ref();
        region.map_or(null_mut(), |region| region.descriptor)
    }
}

pub(super) fn map(len: usize) -> Result<Mapping, OpenError> {
    Mapping::anonymous(len).map_err(|error| OpenError::os("mapping buffers", error))
}
