//! Objects and their tables of functions.
//!
//! Another provider's table may be shorter than its mirror, or have null slots. Read one slot
//! through the raw pointer, and never form a reference to the table.

use std::ffi::{c_char, c_int, c_void};

use crate::records::*;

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

structures! {
    fixed fi_provider {
        version: u32, fi_version: u32, context: fi_context, name: *const c_char,
        getinfo: GetInfo, fabric: OpenFabric, cleanup: slot!(=> ()),
    }

    fixed fid { fclass: usize, context: Void, ops: *const fi_ops }
    growing fi_ops {
        size: usize,
        close: slot!(*mut fid => c_int),
        bind: slot!(*mut fid, *mut fid, u64 => c_int),
        control: slot!(*mut fid, c_int, Void => c_int),
        ops_open: Unused,
    }

    fixed fid_fabric { fid: fid, ops: *const fi_ops_fabric, api_version: u32 }
    growing fi_ops_fabric {
        size: usize,
        domain: slot!(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Void => c_int),
        passive_ep: Unused,
        eq_open: slot!(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Void => c_int),
        wait_open: Unused,
        trywait: slot!(*mut fid_fabric, *mut *mut fid, c_int => c_int),
    }

    fixed fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    growing fi_ops_domain {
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

    fixed fid_mr { fid: fid, mem_desc: Void, key: u64 }
    growing fi_ops_mr {
        size: usize,
        reg: slot!(*mut fid, Bytes, usize, u64, u64, u64, u64, *mut *mut fid_mr, Void => c_int),
        regv: slot!(*mut fid, *const iovec, usize, u64, u64, u64, u64, *mut *mut fid_mr, Void => c_int),
        regattr: slot!(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr => c_int),
    }

    fixed fid_av { fid: fid, ops: *const fi_ops_av }
    growing fi_ops_av {
        size: usize,
        insert: slot!(*mut fid_av, Bytes, usize, *mut fi_addr_t, u64, Void => c_int),
        insertsvc: Unused,
        insertsym: Unused,
        remove: slot!(*mut fid_av, *mut fi_addr_t, usize, u64 => c_int),
        lookup: slot!(*mut fid_av, fi_addr_t, Void, *mut usize => c_int),
        straddr: slot!(*mut fid_av, Bytes, *mut c_char, *mut usize => *const c_char),
        av_set: Unused,
    }

    fixed fid_eq { fid: fid, ops: *const fi_ops_eq }
    growing fi_ops_eq {
        size: usize,
        read: slot!(*mut fid_eq, *mut u32, Void, usize, u64 => isize),
        readerr: slot!(*mut fid_eq, Void, u64 => isize),
        write: slot!(*mut fid_eq, u32, Bytes, usize, u64 => isize),
        sread: slot!(*mut fid_eq, *mut u32, Void, usize, c_int, u64 => isize),
        strerror: slot!(*mut fid_eq, c_int, Bytes, *mut c_char, usize => *const c_char),
    }

    fixed fid_cq { fid: fid, ops: *const fi_ops_cq }
    growing fi_ops_cq {
        size: usize,
        read: slot!(*mut fid_cq, Void, usize => isize),
        readfrom: slot!(*mut fid_cq, Void, usize, *mut fi_addr_t => isize),
        readerr: slot!(*mut fid_cq, *mut fi_cq_err_entry, u64 => isize),
        sread: slot!(*mut fid_cq, Void, usize, Bytes, c_int => isize),
        sreadfrom: slot!(*mut fid_cq, Void, usize, *mut fi_addr_t, Bytes, c_int => isize),
        signal: slot!(*mut fid_cq => c_int),
        strerror: slot!(*mut fid_cq, c_int, Bytes, *mut c_char, usize => *const c_char),
    }

    fixed fid_cntr { fid: fid, ops: *const fi_ops_cntr }
    growing fi_ops_cntr {
        size: usize,
        read: slot!(*mut fid_cntr => u64),
        readerr: slot!(*mut fid_cntr => u64),
        add: slot!(*mut fid_cntr, u64 => c_int),
        set: slot!(*mut fid_cntr, u64 => c_int),
        wait: slot!(*mut fid_cntr, u64, c_int => c_int),
        adderr: slot!(*mut fid_cntr, u64 => c_int),
        seterr: slot!(*mut fid_cntr, u64 => c_int),
    }

    fixed fid_poll { fid: fid, ops: *const fi_ops_poll }
    growing fi_ops_poll {
        size: usize,
        poll: slot!(*mut fid_poll, *mut Void, c_int => c_int),
        poll_add: slot!(*mut fid_poll, *mut fid, u64 => c_int),
        poll_del: slot!(*mut fid_poll, *mut fid, u64 => c_int),
    }

    fixed fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg,
        rma: *const fi_ops_rma, tagged: *const fi_ops_tagged, atomic: *const fi_ops_atomic,
        collective: *const fi_ops_collective,
    }
    growing fi_ops_ep {
        size: usize,
        cancel: slot!(*mut fid, Void => isize),
        getopt: slot!(*mut fid, c_int, c_int, Void, *mut usize => c_int),
        setopt: slot!(*mut fid, c_int, c_int, Bytes, usize => c_int),
        tx_ctx: Unused, rx_ctx: Unused, rx_size_left: Unused, tx_size_left: Unused,
    }
    growing fi_ops_cm {
        size: usize,
        setname: Unused,
        getname: slot!(*mut fid, Void, *mut usize => c_int),
        getpeer: Unused, connect: Unused, listen: Unused, accept: Unused, reject: Unused,
        shutdown: Unused, join: Unused,
    }
    growing fi_ops_collective {
        size: usize,
        barrier: Unused, broadcast: Unused, alltoall: Unused, allreduce: Unused,
        allgather: Unused, reduce_scatter: Unused, reduce: Unused, scatter: Unused,
        gather: Unused, msg: Unused, barrier2: Unused,
    }
    growing fi_ops_msg {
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
    growing fi_ops_tagged {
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
    growing fi_ops_rma {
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
    growing fi_ops_atomic {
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
