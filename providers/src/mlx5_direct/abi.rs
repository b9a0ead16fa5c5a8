//! What `<infiniband/mlx5dv.h>` declares, and the calls that reveal the rings. The `mlx5` lab
//! suite has a C compiler check it.

use std::ffi::c_int;
use std::io;
use std::mem::offset_of;
use std::sync::{Arc, LazyLock};

use rustix::io::Errno;
use tautline_transport::OpenError;

use crate::rdma::abi::*;
use crate::rdma::{Nic, Object, QueuePair, check, load, needs};
use crate::verbs::Shared;

tautline_abi::mirror! {
    const u64 {
        MLX5DV_OBJ_QP = 1,
        MLX5DV_OBJ_CQ = 2,
        MLX5DV_OBJ_SRQ = 4,
        MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1,
    }
    const u32 { MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 1 << 3 }

    struct mlx5dv_qp prefix {
        dbrec: *mut u8,
        ring: *mut u8 = "sq.buf",
        blocks: u32 = "sq.wqe_cnt",
        stride: u32 = "sq.stride",
        _rq: [u64; 2],
        register: *mut u8 = "bf.reg",
        half: u32 = "bf.size",
        comp_mask: u64,
    }
    struct mlx5dv_cq whole {
        buf: *mut u8,
        dbrec: *mut u8,
        cqe_cnt: u32,
        cqe_size: u32,
        cq_uar: *mut u8,
        cqn: u32,
        comp_mask: u64,
    }
    struct mlx5dv_srq prefix {
        buf: *mut u8,
        dbrec: *mut u8,
        stride: u32,
        head: u32,
        tail: u32,
        comp_mask: u64,
    }
    struct mlx5dv_obj prefix {
        qp: *mut ibv_qp = "qp.in",
        qp_out: *mut mlx5dv_qp = "qp.out",
        cq: Opaque = "cq.in",
        cq_out: *mut mlx5dv_cq = "cq.out",
        srq: Opaque = "srq.in",
        srq_out: *mut mlx5dv_srq = "srq.out",
    }
    struct mlx5dv_qp_init_attr prefix { comp_mask: u64, create_flags: u32, _rest: [u64; 3] }
    struct ibv_td_init_attr whole { comp_mask: u32 }
    struct ibv_parent_domain_init_attr whole { pd: Opaque, td: Opaque, comp_mask: u32, _allocators: [usize; 3] }
    // It lies around each context, and grows at its front.
    struct verbs_context suffix {
        alloc_parent_domain: Option<Allocate<ibv_parent_domain_init_attr>>,
        dealloc_td: Option<unsafe extern "C" fn(Opaque) -> c_int>,
        alloc_td: Option<Allocate<ibv_td_init_attr>>,
        _between: [usize; 22],
        sz: usize,
        context: ibv_context,
    }

    /// libmlx5's direct verbs.
    extern Mlx5dv "" {
        fn mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
        fn mlx5dv_create_qp(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp;
    }
}

/// A protection domain whose queue pairs share a BlueFlame register with each other and nobody else.
#[derive(Debug)]
pub(super) struct ThreadDomain {
    parent: Object,
    _thread: Object,
    _nic: Arc<Nic>,
}

impl ThreadDomain {
    pub fn new(nic: &Arc<Nic>) -> io::Result<Self> {
        let context = nic.context();
        // SAFETY: an extended context has its table before it, as long as `sz` says. The device
        // outlives both objects, and the thread domain the parent, by the order of the fields.
        unsafe {
            let table = context
                .wrapping_byte_sub(offset_of!(verbs_context, context))
                .cast::<verbs_context>();
            let is_extended = (*context).abi_compat == usize::MAX;
            if !is_extended || context.cast::<usize>().sub(1).read() < size_of::<verbs_context>() {
                return Err(Errno::OPNOTSUPP.into());
            }
            let verbs_context {
                alloc_parent_domain: Some(alloc_parent),
                dealloc_td: Some(dealloc_td),
                alloc_td: Some(alloc_td),
                ..
            } = *table
            else {
                return Err(Errno::OPNOTSUPP.into());
            };
            let thread = Object::new(alloc_td(context, &mut Default::default()), dealloc_td)?;
            let mut wanted = ibv_parent_domain_init_attr {
                pd: nic.domain(),
                td: thread.raw(),
                ..Default::default()
            };
            let parent = Object::new(alloc_parent(context, &mut wanted), nic.verbs.ibv_dealloc_pd)?;
            Ok(Self {
                parent,
                _thread: thread,
                _nic: nic.clone(),
            })
        }
    }
}

impl Mlx5dv {
    pub(super) fn get() -> Result<&'static Self, OpenError> {
        static LOADED: LazyLock<Result<Mlx5dv, String>> =
            LazyLock::new(|| load(&super::spec::SPEC).and_then(Mlx5dv::find_in));
        LOADED.as_ref().map_err(|cause| needs(32, cause))
    }

    pub(super) fn shared_rings(&self, shared: &Shared) -> io::Result<(mlx5dv_cq, mlx5dv_srq)> {
        let (mut completions, mut receives) = Default::default();
        let mut objects = mlx5dv_obj {
            cq: shared.completions.raw(),
            cq_out: &mut completions,
            srq: shared.srq(),
            srq_out: &mut receives,
            ..Default::default()
        };
        // SAFETY: the queues are alive. With `comp_mask` zero, nothing after it is written.
        check(unsafe { (self.mlx5dv_init_obj)(&mut objects, MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ) })?;
        Ok((completions, receives))
    }

    /// # Safety
    ///
    /// `domain` and `shared` must outlive the queue pair.
    pub(super) unsafe fn queue_pair(
        &self,
        shared: &Shared,
        domain: &ThreadDomain,
        wanted: ibv_qp_init_attr,
    ) -> io::Result<(QueuePair, mlx5dv_qp)> {
        // A short frame is read straight from its completion, but a read's bytes must land in memory.
        let mut options = mlx5dv_qp_init_attr {
            comp_mask: MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
            create_flags: if wanted.srq.is_null() {
                MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE
            } else {
                0
            },
            ..Default::default()
        };
        let mut rings = mlx5dv_qp::default();
        // SAFETY: the caller keeps what the queue pair is made from. With `comp_mask` zero, nothing
        // after it is written.
        unsafe {
            let raw = (self.mlx5dv_create_qp)(
                shared.nic.context(),
                &mut wanted.extended(domain.parent.raw()),
                &mut options,
            );
            let pair = QueuePair::adopt(raw, &shared.completions)?;
            let mut objects = mlx5dv_obj {
                qp: pair.raw(),
                qp_out: &mut rings,
                ..Default::default()
            };
            check((self.mlx5dv_init_obj)(&mut objects, MLX5DV_OBJ_QP))?;
            Ok((pair, rings))
        }
    }
}
