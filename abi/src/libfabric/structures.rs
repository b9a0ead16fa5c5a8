//! Structures, objects and their tables of functions.
//!
//! Another provider's table may be shorter than its mirror, or have null slots. Read one slot
//! through the raw pointer, and never form a reference to the table.

use std::ffi::{c_char, c_int, c_void};

pub use libc::iovec;

pub type fi_addr_t = u64;

/// The offset of `src_addr`, which libfabric 1.20 appended to [`fi_cq_err_entry`].
pub const CQ_ERR_SRC_ADDR: usize = size_of::<fi_cq_err_entry>();

/// A slot that Tautline never calls, and fills only with a refusal that ignores its arguments.
pub type Unused = unsafe extern "C" fn() -> isize;

/// A context, a memory descriptor or a writable buffer.
pub type Void = *mut c_void;
/// A readable buffer.
pub type Bytes = *const c_void;
/// An array of memory descriptors.
pub type Descs = *mut *mut c_void;
type Ep = *mut fid_ep;

macro_rules! slot {
    ($($argument:ty),* => $result:ty) => { unsafe extern "C" fn($($argument),*) -> $result };
}

pub type GetInfo =
    slot!(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info => c_int);
pub type OpenFabric = slot!(*mut fi_fabric_attr, *mut *mut fid_fabric, Void => c_int);

crate::mirror! {
    struct fi_context whole { internal: [*mut c_void; 4] }
    struct fi_context2 whole { internal: [*mut c_void; 8] }

    struct fi_info prefix {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32,
        src_addrlen: usize, dest_addrlen: usize, src_addr: *mut c_void, dest_addr: *mut c_void,
        handle: *mut fid, tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr, nic: *mut c_void,
    }
    struct fi_tx_attr prefix {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        inject_size: usize, size: usize, iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }
    struct fi_rx_attr prefix {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }
    struct fi_ep_attr prefix {
        r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize, mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize, auth_key: *mut u8,
    }
    struct fi_domain_attr prefix {
        domain: *mut fid_domain, name: *mut c_char, threading: c_int, control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize, cq_data_size: usize, cq_cnt: usize, ep_cnt: usize,
        tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize,
        caps: u64, mode: u64, auth_key: *mut u8, auth_key_size: usize, max_err_data: usize,
        mr_cnt: usize, tclass: u32,
    }
    struct fi_fabric_attr prefix {
        fabric: *mut fid_fabric, name: *mut c_char, prov_name: *mut c_char,
        prov_version: u32, api_version: u32,
    }

    struct fi_device_attr whole {
        name: *mut c_char, device_id: *mut c_char, device_version: *mut c_char,
        vendor_id: *mut c_char, driver: *mut c_char, firmware: *mut c_char,
    }
    struct fi_pci_attr whole { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8 }
    struct fi_bus_attr whole { bus_type: c_int, pci: fi_pci_attr = "attr.pci" }
    struct fi_link_attr whole {
        address: *mut c_char, mtu: usize, speed: usize, state: c_int, network_type: *mut c_char,
    }
    struct fid_nic whole {
        fid: fid, device_attr: *mut fi_device_attr, bus_attr: *mut fi_bus_attr,
        link_attr: *mut fi_link_attr, prov_attr: *mut c_void,
    }
    struct fi_av_attr prefix {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize,
        name: *const c_char, map_addr: *mut c_void, flags: u64,
    }
    struct fi_mr_attr prefix {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: *mut c_void, auth_key_size: usize, auth_key: *mut u8, iface: c_int,
    }
    struct fi_eq_attr prefix {
        size: usize, flags: u64, wait_obj: c_int, signaling_vector: c_int, wait_set: *mut c_void,
    }
    struct fi_cq_attr prefix {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int,
        wait_cond: c_int, wait_set: *mut c_void,
    }
    struct fi_cntr_attr prefix { events: c_int, wait_obj: c_int, wait_set: *mut c_void, flags: u64 }
    struct fi_atomic_attr whole { count: usize, size: usize }

    struct fi_cq_entry whole { op_context: *mut c_void }
    struct fi_cq_msg_entry whole { op_context: *mut c_void, flags: u64, len: usize }
    struct fi_cq_data_entry whole {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64,
    }
    struct fi_cq_tagged_entry whole {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64,
    }
    struct fi_cq_err_entry prefix {
        op_context: *mut c_void, flags: u64, len: usize, buf: *mut c_void, data: u64, tag: u64,
        olen: usize, err: c_int, prov_errno: c_int, err_data: *mut c_void, err_data_size: usize,
    }

    struct fi_ioc whole { addr: *mut c_void, count: usize }
    struct fi_rma_iov whole { addr: u64, len: usize, key: u64 }
    struct fi_rma_ioc whole { addr: u64, count: usize, key: u64 }
    struct fi_msg whole {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        context: *mut c_void, data: u64,
    }
    struct fi_msg_tagged whole {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        tag: u64, ignore: u64, context: *mut c_void, data: u64,
    }
    struct fi_msg_rma whole {
        msg_iov: *const iovec, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: *mut c_void, data: u64,
    }
    struct fi_msg_atomic whole {
        msg_iov: *const fi_ioc, desc: *mut *mut c_void, iov_count: usize, addr: fi_addr_t,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: c_int, op: c_int,
        context: *mut c_void, data: u64,
    }

    struct fi_provider whole {
        version: u32, fi_version: u32, context: fi_context, name: *const c_char,
        getinfo: GetInfo, fabric: OpenFabric, cleanup: slot!(=> ()),
    }

    struct fid whole { fclass: usize, context: Void, ops: *const fi_ops }
    struct fi_ops prefix {
        size: usize,
        close: slot!(*mut fid => c_int),
        bind: slot!(*mut fid, *mut fid, u64 => c_int),
        control: slot!(*mut fid, c_int, Void => c_int),
        ops_open: Unused,
    }

    struct fid_fabric whole { fid: fid, ops: *const fi_ops_fabric, api_version: u32 }
    struct fi_ops_fabric prefix {
        size: usize,
        domain: slot!(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Void => c_int),
        passive_ep: Unused,
        eq_open: slot!(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Void => c_int),
        wait_open: Unused,
        trywait: slot!(*mut fid_fabric, *mut *mut fid, c_int => c_int),
    }

    struct fid_domain whole { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    struct fi_ops_domain prefix {
        size: usize,
        av_open: slot!(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Void => c_int),
        cq_open: slot!(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Void => c_int),
        endpoint: slot!(*mut fid_domain, *mut fi_info, *mut Ep, Void => c_int),
        scalable_ep: Unused,
        cntr_open: slot!(*mut fid_domain, *mut fi_cntr_attr, *mut *mut fid_cntr, Void => c_int),
        poll_open: slot!(*mut fid_domain, Void, *mut *mut fid_poll => c_int),
        stx_ctx: Unused,
        srx_ctx: Unused,
        query_atomic: slot!(*mut fid_domain, c_int, c_int, *mut fi_atomic_attr, u64 => c_int),
        query_collective: Unused,
    }

    struct fid_mr whole { fid: fid, mem_desc: Void, key: u64 }
    struct fi_ops_mr prefix {
        size: usize,
        reg: slot!(*mut fid, Bytes, usize, u64, u64, u64, u64, *mut *mut fid_mr, Void => c_int),
        regv: slot!(*mut fid, *const iovec, usize, u64, u64, u64, u64, *mut *mut fid_mr, Void => c_int),
        regattr: slot!(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr => c_int),
    }

    struct fid_av whole { fid: fid, ops: *const fi_ops_av }
    struct fi_ops_av prefix {
        size: usize,
        insert: slot!(*mut fid_av, Bytes, usize, *mut fi_addr_t, u64, Void => c_int),
        insertsvc: Unused,
        insertsym: Unused,
        remove: slot!(*mut fid_av, *mut fi_addr_t, usize, u64 => c_int),
        lookup: slot!(*mut fid_av, fi_addr_t, Void, *mut usize => c_int),
        straddr: slot!(*mut fid_av, Bytes, *mut c_char, *mut usize => *const c_char),
        av_set: Unused,
    }

    struct fid_eq whole { fid: fid, ops: *const fi_ops_eq }
    struct fi_ops_eq prefix {
        size: usize,
        read: slot!(*mut fid_eq, *mut u32, Void, usize, u64 => isize),
        readerr: slot!(*mut fid_eq, Void, u64 => isize),
        write: slot!(*mut fid_eq, u32, Bytes, usize, u64 => isize),
        sread: slot!(*mut fid_eq, *mut u32, Void, usize, c_int, u64 => isize),
        strerror: slot!(*mut fid_eq, c_int, Bytes, *mut c_char, usize => *const c_char),
    }

    struct fid_cq whole { fid: fid, ops: *const fi_ops_cq }
    struct fi_ops_cq prefix {
        size: usize,
        read: slot!(*mut fid_cq, Void, usize => isize),
        readfrom: slot!(*mut fid_cq, Void, usize, *mut fi_addr_t => isize),
        readerr: slot!(*mut fid_cq, *mut fi_cq_err_entry, u64 => isize),
        sread: slot!(*mut fid_cq, Void, usize, Bytes, c_int => isize),
        sreadfrom: slot!(*mut fid_cq, Void, usize, *mut fi_addr_t, Bytes, c_int => isize),
        signal: slot!(*mut fid_cq => c_int),
        strerror: slot!(*mut fid_cq, c_int, Bytes, *mut c_char, usize => *const c_char),
    }

    struct fid_cntr whole { fid: fid, ops: *const fi_ops_cntr }
    struct fi_ops_cntr prefix {
        size: usize,
        read: slot!(*mut fid_cntr => u64),
        readerr: slot!(*mut fid_cntr => u64),
        add: slot!(*mut fid_cntr, u64 => c_int),
        set: slot!(*mut fid_cntr, u64 => c_int),
        wait: slot!(*mut fid_cntr, u64, c_int => c_int),
        adderr: slot!(*mut fid_cntr, u64 => c_int),
        seterr: slot!(*mut fid_cntr, u64 => c_int),
    }

    struct fid_poll whole { fid: fid, ops: *const fi_ops_poll }
    struct fi_ops_poll prefix {
        size: usize,
        poll: slot!(*mut fid_poll, *mut Void, c_int => c_int),
        poll_add: slot!(*mut fid_poll, *mut fid, u64 => c_int),
        poll_del: slot!(*mut fid_poll, *mut fid, u64 => c_int),
    }

    struct fid_ep whole {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg,
        rma: *const fi_ops_rma, tagged: *const fi_ops_tagged, atomic: *const fi_ops_atomic,
        collective: *const fi_ops_collective,
    }
    struct fi_ops_ep prefix {
        size: usize,
        cancel: slot!(*mut fid, Void => isize),
        getopt: slot!(*mut fid, c_int, c_int, Void, *mut usize => c_int),
        setopt: slot!(*mut fid, c_int, c_int, Bytes, usize => c_int),
        tx_ctx: Unused, rx_ctx: Unused, rx_size_left: Unused, tx_size_left: Unused,
    }
    struct fi_ops_cm prefix {
        size: usize,
        setname: Unused,
        getname: slot!(*mut fid, Void, *mut usize => c_int),
        getpeer: Unused, connect: Unused, listen: Unused, accept: Unused, reject: Unused,
        shutdown: Unused, join: Unused,
    }
    struct fi_ops_collective prefix {
        size: usize,
        barrier: Unused, broadcast: Unused, alltoall: Unused, allreduce: Unused,
        allgather: Unused, reduce_scatter: Unused, reduce: Unused, scatter: Unused,
        gather: Unused, msg: Unused, barrier2: Unused,
    }
    struct fi_ops_msg prefix {
        size: usize,
        recv: slot!(Ep, Void, usize, Void, fi_addr_t, Void => isize),
        recvv: slot!(Ep, *const iovec, Descs, usize, fi_addr_t, Void => isize),
        recvmsg: slot!(Ep, *const fi_msg, u64 => isize),
        send: slot!(Ep, Bytes, usize, Void, fi_addr_t, Void => isize),
        sendv: slot!(Ep, *const iovec, Descs, usize, fi_addr_t, Void => isize),
        sendmsg: slot!(Ep, *const fi_msg, u64 => isize),
        inject: slot!(Ep, Bytes, usize, fi_addr_t => isize),
        senddata: slot!(Ep, Bytes, usize, Void, u64, fi_addr_t, Void => isize),
        injectdata: slot!(Ep, Bytes, usize, u64, fi_addr_t => isize),
    }
    struct fi_ops_tagged prefix {
        size: usize,
        recv: slot!(Ep, Void, usize, Void, fi_addr_t, u64, u64, Void => isize),
        recvv: slot!(Ep, *const iovec, Descs, usize, fi_addr_t, u64, u64, Void => isize),
        recvmsg: slot!(Ep, *const fi_msg_tagged, u64 => isize),
        send: slot!(Ep, Bytes, usize, Void, fi_addr_t, u64, Void => isize),
        sendv: slot!(Ep, *const iovec, Descs, usize, fi_addr_t, u64, Void => isize),
        sendmsg: slot!(Ep, *const fi_msg_tagged, u64 => isize),
        inject: slot!(Ep, Bytes, usize, fi_addr_t, u64 => isize),
        senddata: slot!(Ep, Bytes, usize, Void, u64, fi_addr_t, u64, Void => isize),
        injectdata: slot!(Ep, Bytes, usize, u64, fi_addr_t, u64 => isize),
    }
    struct fi_ops_rma prefix {
        size: usize,
        read: slot!(Ep, Void, usize, Void, fi_addr_t, u64, u64, Void => isize),
        readv: slot!(Ep, *const iovec, Descs, usize, fi_addr_t, u64, u64, Void => isize),
        readmsg: slot!(Ep, *const fi_msg_rma, u64 => isize),
        write: slot!(Ep, Bytes, usize, Void, fi_addr_t, u64, u64, Void => isize),
        writev: slot!(Ep, *const iovec, Descs, usize, fi_addr_t, u64, u64, Void => isize),
        writemsg: slot!(Ep, *const fi_msg_rma, u64 => isize),
        inject: slot!(Ep, Bytes, usize, fi_addr_t, u64, u64 => isize),
        writedata: slot!(Ep, Bytes, usize, Void, u64, fi_addr_t, u64, u64, Void => isize),
        injectdata: slot!(Ep, Bytes, usize, u64, fi_addr_t, u64, u64 => isize),
    }
    struct fi_ops_atomic prefix {
        size: usize,
        write: slot!(Ep, Bytes, usize, Void, fi_addr_t, u64, u64, c_int, c_int, Void => isize),
        writev: slot!(Ep, *const fi_ioc, Descs, usize, fi_addr_t, u64, u64, c_int, c_int, Void => isize),
        writemsg: slot!(Ep, *const fi_msg_atomic, u64 => isize),
        inject: slot!(Ep, Bytes, usize, fi_addr_t, u64, u64, c_int, c_int => isize),
        readwrite: slot!(
            Ep, Bytes, usize, Void, Void, Void, fi_addr_t, u64, u64, c_int, c_int, Void => isize
        ),
        readwritev: slot!(
            Ep, *const fi_ioc, Descs, usize, *const fi_ioc, Descs, usize,
            fi_addr_t, u64, u64, c_int, c_int, Void => isize
        ),
        readwritemsg: slot!(Ep, *const fi_msg_atomic, *const fi_ioc, Descs, usize, u64 => isize),
        compwrite: slot!(
            Ep, Bytes, usize, Void, Bytes, Void, Void, Void,
            fi_addr_t, u64, u64, c_int, c_int, Void => isize
        ),
        compwritev: slot!(
            Ep, *const fi_ioc, Descs, usize, *const fi_ioc, Descs, usize, *const fi_ioc, Descs, usize,
            fi_addr_t, u64, u64, c_int, c_int, Void => isize
        ),
        compwritemsg: slot!(
            Ep, *const fi_msg_atomic, *const fi_ioc, Descs, usize, *const fi_ioc, Descs, usize,
            u64 => isize
        ),
        writevalid: slot!(Ep, c_int, c_int, *mut usize => c_int),
        readwritevalid: slot!(Ep, c_int, c_int, *mut usize => c_int),
        compwritevalid: slot!(Ep, c_int, c_int, *mut usize => c_int),
    }
}
