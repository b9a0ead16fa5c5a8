//! Domains and their memory regions.

use crate::domain::DeviceRegion;
use crate::status::Status;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use tautline::RawBytes;
use tautline_abi::libfabric::*;
use tautline_transport::gate::Gate;

use super::{
    Member, Object, atomic, base, closing_with, code, counter, endpoint, info, poll_set, queue,
    text, unsupported, vector,
};
use crate::dialect::Dialect;
use crate::domain::Domain;
use crate::name::Format;
use crate::status::ensure;
use crate::{selection, token};

type Handle = Object<fid_domain>;
/// A region, and its key if peers can reach it.
type MrObject = Object<fid_mr, (Member, Option<u64>, Option<DeviceRegion>)>;

static BASE: fi_ops = fi_ops {
    bind,
    ..closing_with(close)
};
static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: vector::open,
    cq_open: queue::open,
    endpoint: endpoint::open,
    scalable_ep: unsupported,
    cntr_open: counter::open,
    poll_open: poll_set::open,
    stx_ctx: unsupported,
    srx_ctx: unsupported,
    query_atomic: atomic::query,
    query_collective: unsupported,
};
static REGISTRATION: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg,
    regv,
    regattr,
};
static REGION: fi_ops = fi_ops {
    bind: bind_region,
    control: control_region,
    ..closing_with(close_region)
};

pub(super) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    domain: *mut *mut fid_domain,
    context: Void,
) -> c_int {
    code(|| {
        let asked = info::attributes(&*info);
        ensure(asked.unmet().is_none(), FI_EINVAL)?;
        let (format, source) = info::source(&*info)?;
        let local = source.map(|at| at.ip());
        let selected = selection::select(asked.wanted(), text(asked.domain.name).as_deref(), local);
        let selected = selected.map_err(|_| FI_EINVAL)?;
        let dialect = Dialect {
            format,
            ip: Some(selected.ip),
            token: match format {
                Format::Opaque => token::given(),
                Format::Socket => Some(token::required()?),
            },
            chooses_keys: asked.has_mr_mode(FI_MR_PROV_KEY),
            has_virtual_addresses: asked.has_mr_mode(FI_MR_PROV_KEY | FI_MR_VIRT_ADDR),
            counts_remote: asked.wanted() & FI_RMA_EVENT != 0,
            takes_gpu_memory: asked.wants_gpu(),
        };
        let gate = |own: &Weak<_>| {
            Gate::new(Domain::new(selected.request, dialect, own.clone()), |_| {
                true
            })
        };
        let member = Member {
            gate: Arc::new_cyclic(gate),
            objects: Arc::default(),
            is_serial: asked.domain.threading == FI_THREAD_DOMAIN,
            index: 0,
            bell: None,
            sleeps: false,
            api: (*fabric).api_version,
            format,
        };
        let fid = base(FI_CLASS_DOMAIN, context, &BASE);
        Handle::give(
            fid_domain {
                fid,
                ops: &OPS,
                mr: &REGISTRATION,
            },
            member,
            domain,
        )
    })
}

unsafe extern "C" fn close(domain: *mut fid) -> c_int {
    code(|| {
        ensure(
            Arc::strong_count(&Handle::own(domain).objects) == 1,
            FI_EBUSY,
        )?;
        Handle::free(domain)
    })
}

/// An event queue may be bound, but registration never reports through it.
unsafe extern "C" fn bind(_: *mut fid, object: *mut fid, flags: u64) -> c_int {
    code(|| {
        ensure((*object).fclass == FI_CLASS_EQ, FI_EINVAL)?;
        ensure(flags == 0, FI_ENOSYS)
    })
}

#[allow(clippy::too_many_arguments, reason = "libfabric's signature")]
unsafe extern "C" fn reg(
    domain: *mut fid,
    start: Bytes,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    _flags: u64,
    region: *mut *mut fid_mr,
    context: Void,
) -> c_int {
    let memory = RawBytes::new(start.cast(), len);
    code(|| {
        register(
            domain,
            (memory, FI_HMEM_SYSTEM),
            (access, offset, key),
            region,
            context,
        )
    })
}

unsafe fn register(
    domain: *mut fid,
    (memory, iface): (RawBytes, c_int),
    (access, offset, key): (u64, u64, u64),
    region: *mut *mut fid_mr,
    context: Void,
) -> Status {
    ensure(offset == 0, FI_EINVAL)?;
    ensure([FI_HMEM_SYSTEM, FI_HMEM_CUDA].contains(&iface), FI_ENOSYS)?;
    let parent = Handle::own(domain);
    let (window, device) =
        parent.control(|domain| domain.register(key, memory, access, iface == FI_HMEM_CUDA))?;
    let face = fid_mr {
        fid: base(FI_CLASS_MR, context, &REGION),
        mem_desc: null_mut(),
        key: window.unwrap_or(key),
    };
    MrObject::give(face, (parent.sibling(0), window, device), region)
}

#[allow(clippy::too_many_arguments, reason = "libfabric's signature")]
unsafe extern "C" fn regv(
    domain: *mut fid,
    vector: *const iovec,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    region: *mut *mut fid_mr,
    context: Void,
) -> c_int {
    if len != 1 {
        return -FI_EINVAL;
    }
    let iovec { iov_base, iov_len } = *vector;
    reg(
        domain, iov_base, iov_len, access, offset, key, flags, region, context,
    )
}

unsafe extern "C" fn regattr(
    domain: *mut fid,
    asked: *const fi_mr_attr,
    _flags: u64,
    region: *mut *mut fid_mr,
) -> c_int {
    let (vector, len, access) = ((*asked).mr_iov, (*asked).iov_count, (*asked).access);
    let (offset, key, context) = ((*asked).offset, (*asked).requested_key, (*asked).context);
    code(|| {
        ensure(len == 1, FI_EINVAL)?;
        // Without FI_HMEM, this field is to be ignored, and older programs lack it.
        let has_iface =
            Handle::own(domain).control(|domain| Ok(domain.dialect.takes_gpu_memory))?;
        let iface = if has_iface {
            (*asked).iface
        } else {
            FI_HMEM_SYSTEM
        };
        let memory = RawBytes::new((*vector).iov_base.cast(), (*vector).iov_len);
        register(
            domain,
            (memory, iface),
            (access, offset, key),
            region,
            context,
        )
    })
}

unsafe extern "C" fn close_region(region: *mut fid) -> c_int {
    code(|| {
        let (member, window, device) = MrObject::own(region);
        if window.is_some() || device.is_some() {
            member.control(|domain| {
                domain.deregister(*window, *device);
                Ok(())
            })?;
        }
        MrObject::free(region)
    })
}

/// A region serves every endpoint of its domain from the start.
unsafe extern "C" fn bind_region(region: *mut fid, object: *mut fid, flags: u64) -> c_int {
    code(|| {
        if (*object).fclass == FI_CLASS_EP {
            return Ok(());
        }
        ensure((*object).fclass == FI_CLASS_CNTR, FI_ENOSYS)?;
        ensure(flags == FI_REMOTE_WRITE, FI_EBADFLAGS)?;
        let ((member, key, _), counter) = (MrObject::own(region), Object::<fid_cntr>::own(object));
        ensure(Arc::ptr_eq(&member.gate, &counter.gate), FI_EDOMAIN)?;
        member.control(|domain| domain.count_writes(key.ok_or(FI_EINVAL)?, counter.index))
    })
}

unsafe extern "C" fn control_region(_: *mut fid, command: c_int, _: Void) -> c_int {
    code(|| ensure(command == FI_ENABLE, FI_ENOSYS))
}
