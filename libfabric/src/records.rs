//! Structures that hold only data. All of them are valid when zeroed.

use std::ffi::{c_char, c_int, c_void};

pub use libc::iovec;

use crate::tables::{fid, fid_domain, fid_fabric};

pub type fi_addr_t = u64;

/// The offset of `src_addr`, which libfabric 1.20 appended to [`fi_cq_err_entry`].
pub const CQ_ERR_SRC_ADDR: usize = size_of::<fi_cq_err_entry>();

macro_rules! records {
    ($($growth:ident $name:ident $fields:tt)*) => {
        structures! { $($growth $name $fields)* }
        $(impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: every field is an integer or a raw pointer.
                unsafe { std::mem::zeroed() }
            }
        })*
    };
}

records! {
    fixed fi_context { internal: [*mut c_void; 4] }
    fixed fi_context2 { internal: [*mut c_void; 8] }

    growing fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32,
        src_addrlen: usize, dest_addrlen: usize, src_addr: *mut c_void, dest_addr: *mut c_void,
        handle: *mut fid, tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr, nic: *mut c_void,
    }
    growing fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        inject_size: usize, size: usize, iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }
    growing fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }
    growing fi_ep_attr {
        r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize, mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize, auth_key: *mut u8,
    }
    growing fi_domain_attr {
        domain: *mut fid_domain, name: *mut c_char, threading: c_int, control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize, cq_data_size: usize, cq_cnt: usize, ep_cnt: usize,
        tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize,
        caps: u64, mode: u64, auth_key: *mut u8, auth_key_size: usize, max_err_data: usize,
        mr_cnt: usize, tclass: u32,
    }
    growing fi_fabric_attr {
        fabric: *mut fid_fabric, name: *mut c_char, prov_name: *mut c_char,
        prov_version: u32, api_version: u32,
    }

    growing fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize,
        name: *const c_char, map_addr: *mut c_void, flags: u64,
    }
    growing fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: *mut c_void, auth_key_size: usize, auth_key: *mut u8, iface: c_int,
    }
    growing fi_eq_attr {
        size: usize, flags: u64, wait_obj: c_int, signaling_vector: c_int, wait_set: *mut c_void,
    }
    growing fi_cq_attr {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int,
        wait_cond: c_int, wait_set: *mut c_void,
    }
    growing fi_cntr_attr { events: c_int, wait_obj: c_int, wait_set: *mut c_void, flags: u64 }
    fixed fi_atomic_attr { count: usize, size: usize }

    fixed fi_cq_entry { op_context: *mut c_void }
    fixed fi_cq_msg_entry { op_context: *mut c_void, flags: u64, len: usize }
    fixed fi_cq_data_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64,
    }
    fixed fi_cq_tagged_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64,
    }
    growing fi_cq_err_entry {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64,
        olen: usize, err: c_int, prov_errno: c_int, err_data: *mut c_void, err_data_size: usize,
    }

    fixed fi_ioc { addr: *mut c_void, count: usize }
    fixed fi_rma_iov { addr: u64, len: usize, key: u64 }
    fixed fi_rma_ioc { addr: u64, count: usize, key: u64 }
    fixed fi_msg {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        context: *mut c_void, data: u64,
    }
    fixed fi_msg_tagged {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        tag: u64, ignore: u64, context: *mut c_void, data: u64,
    }
    fixed fi_msg_rma {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: *mut c_void, data: u64,
    }
    fixed fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: c_int, op: c_int,
        context: *mut c_void, data: u64,
    }
}
