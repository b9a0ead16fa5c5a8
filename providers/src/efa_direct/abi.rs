//! What `<infiniband/efadv.h>` declares. The `efa` lab suite has a C compiler check it.

use std::ffi::c_int;
use std::sync::LazyLock;

use tautline_transport::OpenError;

use crate::rdma::abi::*;
use crate::rdma::{load, needs};

tautline_abi::mirror! {
    const u32 {
        EFADV_DEVICE_ATTR_CAPS_RDMA_READ = 1,
        EFADV_DEVICE_ATTR_CAPS_RNR_RETRY = 2,
        EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE = 8,
        EFADV_QP_DRIVER_TYPE_SRD = 0,
    }

    struct efadv_device_attr prefix {
        _comp_mask: u64,
        _max_wr: [u32; 2],
        _max_sge: [u16; 2],
        inline_buf_size: u16,
        _inline_buf_size_ex: u16,
        device_caps: u32,
        max_rdma_size: u32,
    }
    struct efadv_ah_attr prefix { _comp_mask: u64, ahn: u16, _reserved: [u8; 6] }
    struct efadv_qp_init_attr prefix { _comp_mask: u64, driver_qp_type: u32, _options: u32 }
    struct efadv_wq_attr prefix {
        _comp_mask: u64,
        buffer: *mut u8,
        entry_size: u32,
        num_entries: u32,
        doorbell: *mut u8,
        max_batch: u32,
        _caps: u32,
    }
    struct efadv_cq_attr prefix {
        _comp_mask: u64,
        buffer: *mut u8,
        entry_size: u32,
        num_entries: u32,
        doorbell: *mut u8,
    }

    /// libefa's direct verbs. Each takes the length of its structure, which may grow.
    extern Efadv "" {
        fn efadv_query_qp_wqs(*mut ibv_qp, *mut efadv_wq_attr, *mut efadv_wq_attr, u32) -> c_int;
        fn efadv_query_cq(Opaque, *mut efadv_cq_attr, u32) -> c_int;
        fn efadv_query_device(*mut ibv_context, *mut efadv_device_attr, u32) -> c_int;
        fn efadv_query_ah(Opaque, *mut efadv_ah_attr, u32) -> c_int;
        fn efadv_create_qp_ex(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut efadv_qp_init_attr, u32) -> *mut ibv_qp;
    }
}

impl Efadv {
    pub(super) fn get() -> Result<&'static Self, OpenError> {
        static LOADED: LazyLock<Result<Efadv, String>> =
            LazyLock::new(|| load(&super::spec::SPEC).and_then(Efadv::find_in));
        LOADED.as_ref().map_err(|cause| needs(59, cause))
    }
}
