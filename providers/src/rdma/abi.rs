//! What `<infiniband/verbs.h>` declares. The `verbs` lab suite has a C compiler check it.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use tautline_transport::OpenError;

use super::library::{load_verbs, needs};

/// An object whose members are of no concern.
pub type Opaque = *mut c_void;
/// Posts a chain of requests of type `R` to a queue of type `Q`.
pub type Post<Q, R> = unsafe extern "C" fn(*mut Q, *mut R, *mut *mut R) -> c_int;
/// Makes an object in a context.
pub type Allocate<A> = unsafe extern "C" fn(*mut ibv_context, *mut A) -> Opaque;

tautline_abi::mirror! {
    const c_int {
        IBV_ACCESS_LOCAL_WRITE = 1,
        IBV_ACCESS_REMOTE_WRITE = 2,
        IBV_ACCESS_REMOTE_READ = 4,
        IBV_ACCESS_REMOTE_ATOMIC = 8,
        IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
        IBV_QP_STATE = 1,
        IBV_QP_ACCESS_FLAGS = 1 << 3,
        IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5,
        IBV_QP_QKEY = 1 << 6,
        IBV_QP_AV = 1 << 7,
        IBV_QP_PATH_MTU = 1 << 8,
        IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11,
        IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_MIN_RNR_TIMER = 1 << 15,
        IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_DEST_QPN = 1 << 20,
    }
    const u32 {
        IBV_ATOMIC_NONE = 0,
        IBV_ATOMIC_GLOB = 2,
        IBV_GID_TYPE_ROCE_V2 = 2,
        IBV_MTU_256 = 1,
        IBV_MTU_4096 = 5,
        IBV_QPS_RESET = 0,
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,
        IBV_QPT_RC = 2,
        IBV_QPT_UD = 4,
        IBV_QPT_DRIVER = 0xff,
        IBV_QP_INIT_ATTR_PD = 1,
        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_LEN_ERR = 1,
        IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
    }
    const u8 { IBV_LINK_LAYER_INFINIBAND = 1, IBV_LINK_LAYER_ETHERNET = 2, IBV_QPF_GRH_REQUIRED = 1 }
    const c_uint { IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8, IBV_WC_WITH_IMM = 2 }

    struct ibv_context whole {
        _device: Opaque,
        _before_poll: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(Opaque, c_int, *mut ibv_wc) -> c_int> = "ops.poll_cq",
        req_notify_cq: Option<unsafe extern "C" fn(Opaque, c_int) -> c_int> = "ops.req_notify_cq",
        _before_srq: [usize; 7],
        post_srq_recv: Option<Post<c_void, ibv_recv_wr>> = "ops.post_srq_recv",
        _before_send: [usize; 4],
        post_send: Option<Post<ibv_qp, ibv_send_wr>> = "ops.post_send",
        post_recv: Option<Post<ibv_qp, ibv_recv_wr>> = "ops.post_recv",
        _other_operations: [usize; 5],
        _descriptors: [c_int; 3],
        _mutex: [usize; size_of::<libc::pthread_mutex_t>() / 8],
        abi_compat: usize,
    }
    struct ibv_device_attr whole {
        _identity: [u64; 12],
        _vendor_id: u32,
        vendor_part_id: u32,
        _versions: [u32; 2],
        max_qp_wr: c_int,
        _before_cqe: [c_int; 4],
        max_cqe: c_int,
        _before_rd_atom: [c_int; 2],
        max_qp_rd_atom: c_int,
        _before_init_rd_atom: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _max_ee_init_rd_atom: c_int,
        atomic_cap: u32,
        _before_srq: [c_int; 12],
        max_srq_wr: c_int,
        _rest: [c_int; 3],
    }
    struct ibv_port_attr prefix {
        _state_and_max_mtu: [u32; 2],
        active_mtu: u32,
        gid_tbl_len: c_int,
        _port_cap_flags: u32,
        max_msg_sz: u32,
        _violations: [u32; 2],
        pkey_tbl_len: u16,
        lid: u16,
        _before_link_layer: [u8; 10],
        link_layer: u8,
        flags: u8,
        _port_cap_flags2: u16,
    }
    struct ibv_gid_entry whole {
        gid: [u64; 2],
        gid_index: u32,
        _port_num: u32,
        gid_type: u32,
        _ndev_ifindex: u32,
    }
    struct ibv_comp_channel prefix { _context: Opaque, fd: c_int }
    struct ibv_mr prefix { _before_keys: [usize; 4], _handle: u32, lkey: u32, rkey: u32 }
    struct ibv_qp prefix { _pointers: [usize; 6], _handle: u32, qp_num: u32 }
    struct ibv_srq_init_attr whole {
        _srq_context: Opaque,
        max_wr: u32 = "attr.max_wr",
        max_sge: u32 = "attr.max_sge",
        _srq_limit: u32,
    }
    struct ibv_qp_cap whole {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ibv_qp_init_attr whole {
        _qp_context: Opaque,
        send_cq: Opaque,
        recv_cq: Opaque,
        srq: Opaque,
        cap: ibv_qp_cap,
        qp_type: u32,
        _sq_sig_all: c_int,
    }
    struct ibv_qp_init_attr_ex prefix {
        _qp_context: Opaque,
        send_cq: Opaque,
        recv_cq: Opaque,
        srq: Opaque,
        cap: ibv_qp_cap,
        qp_type: u32,
        _sq_sig_all: c_int,
        comp_mask: u32,
        pd: Opaque,
        _options: [u64; 8],
    }
    struct ibv_ah_attr whole {
        dgid: [u64; 2] = "grh.dgid",
        _flow_label: u32,
        sgid_index: u8 = "grh.sgid_index",
        hop_limit: u8 = "grh.hop_limit",
        traffic_class: u8 = "grh.traffic_class",
        _padding: u8,
        dlid: u16,
        sl: u8,
        _path_bits_and_rate: [u8; 2],
        is_global: u8,
        port_num: u8,
    }
    struct ibv_qp_attr whole {
        qp_state: u32,
        _cur_qp_state: u32,
        path_mtu: u32,
        _path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_int,
        _cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        _alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        _before_rd_atomic: [u8; 4],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate: [u8; 2],
        _rate_limit: u32,
    }
    struct ibv_sge whole { addr: u64, length: u32, lkey: u32 }
    struct ibv_recv_wr whole { wr_id: u64, _next: Opaque, sg_list: *mut ibv_sge, num_sge: c_int }
    struct ibv_send_wr whole {
        wr_id: u64,
        _next: Opaque,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: c_uint,
        imm_data: u32,
        target: u64 = "wr.rdma.remote_addr",
        first: [u32; 2] = "wr.atomic.compare_add",
        swap: u64 = "wr.atomic.swap",
        atomic_rkey: u32 = "wr.atomic.rkey",
        _rest: [u64; 7],
    }
    struct ibv_wc whole {
        wr_id: u64,
        status: u32,
        _opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        _src_qp: u32,
        wc_flags: c_uint,
        _rest: [u32; 2],
    }

    /// libibverbs's exported functions. The data path is in each context's own table.
    extern Ibverbs "" {
        fn ibv_get_device_list(*mut c_int) -> *mut Opaque;
        fn ibv_free_device_list(*mut Opaque);
        fn ibv_get_device_name(Opaque) -> *const c_char;
        fn ibv_open_device(Opaque) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, Opaque) -> c_int;
        fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        fn ibv_fork_init() -> c_int;
        fn ibv_alloc_pd(*mut ibv_context) -> Opaque;
        fn ibv_dealloc_pd(Opaque) -> c_int;
        fn ibv_reg_mr_iova2(Opaque, *mut u8, usize, u64, c_uint) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, Opaque, *mut ibv_comp_channel, c_int) -> Opaque;
        fn ibv_destroy_cq(Opaque) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut Opaque, *mut Opaque) -> c_int;
        fn ibv_ack_cq_events(Opaque, c_uint);
        fn ibv_create_srq(Opaque, *mut ibv_srq_init_attr) -> Opaque;
        fn ibv_destroy_srq(Opaque) -> c_int;
        fn ibv_create_qp(Opaque, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_create_ah(Opaque, *mut ibv_ah_attr) -> Opaque;
        fn ibv_destroy_ah(Opaque) -> c_int;
    }
}

impl ibv_recv_wr {
    /// A receive into one piece, known by its buffer's index.
    #[inline(always)]
    pub fn of(buffer: u16, piece: &mut ibv_sge) -> Self {
        Self {
            wr_id: buffer.into(),
            sg_list: piece,
            num_sge: 1,
            ..Default::default()
        }
    }
}

impl ibv_qp_init_attr {
    /// The same wishes for a vendor's own verb, in the protection domain `pd`.
    pub fn extended(self, pd: Opaque) -> ibv_qp_init_attr_ex {
        let Self {
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            ..
        } = self;
        ibv_qp_init_attr_ex {
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd,
            ..Default::default()
        }
    }
}

/// C conditions on the members of `ibv_send_wr`'s union that share `target` and `first`.
pub const SEND_UNION: [&str; 5] = [
    "offsetof(struct ibv_send_wr, wr.atomic.remote_addr) == offsetof(struct ibv_send_wr, wr)",
    "offsetof(struct ibv_send_wr, wr.ud.ah) == offsetof(struct ibv_send_wr, wr)",
    "offsetof(struct ibv_send_wr, wr.rdma.rkey) == offsetof(struct ibv_send_wr, wr) + 8",
    "offsetof(struct ibv_send_wr, wr.ud.remote_qpn) == offsetof(struct ibv_send_wr, wr) + 8",
    "offsetof(struct ibv_send_wr, wr.ud.remote_qkey) == offsetof(struct ibv_send_wr, wr) + 12",
];

impl Ibverbs {
    /// The functions, loaded on first use.
    pub fn get() -> Result<&'static Self, OpenError> {
        static LOADED: LazyLock<Result<Ibverbs, String>> =
            LazyLock::new(|| load_verbs().and_then(Ibverbs::find_in));
        LOADED.as_ref().map_err(|cause| needs(32, cause))
    }
}

/// What older libraries lack.
pub mod dma_buf {
    use super::{Opaque, c_int, ibv_mr};

    tautline_abi::mirror! {
        /// Its function.
        extern Api "" {
            fn ibv_reg_dmabuf_mr(Opaque, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        }
    }
}
