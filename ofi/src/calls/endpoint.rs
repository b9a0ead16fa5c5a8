//! Endpoints, but for their data transfers.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tautline::Error;
use tautline_abi::libfabric::*;

use super::waiting::output;
use super::{
    Member, Object, atomic, base, closing_with, code, copy_out, info, messages, post, rma,
    unsupported,
};
use crate::attributes::{RECEIVE_FLAGS, TRANSMIT_FLAGS};
use crate::name::Format;
use crate::status::{self, Status, ensure};

/// How long closing waits for a peer to take what was reported as sent.
const LINGER: Duration = Duration::from_secs(300);
const TURN: Duration = Duration::from_millis(1);

type Handle = Object<fid_ep>;

static BASE: fi_ops = fi_ops {
    bind,
    control,
    ..closing_with(close)
};
static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel,
    getopt,
    setopt,
    tx_ctx: unsupported,
    rx_ctx: unsupported,
    rx_size_left: unsupported,
    tx_size_left: unsupported,
};
static NAMING: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: unsupported,
    getname,
    getpeer: unsupported,
    connect: unsupported,
    listen: unsupported,
    accept: unsupported,
    reject: unsupported,
    shutdown: unsupported,
    join: unsupported,
};
static COLLECTIVES: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: unsupported,
    broadcast: unsupported,
    alltoall: unsupported,
    allreduce: unsupported,
    allgather: unsupported,
    reduce_scatter: unsupported,
    reduce: unsupported,
    scatter: unsupported,
    gather: unsupported,
    msg: unsupported,
    barrier2: unsupported,
};

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    endpoint: *mut *mut fid_ep,
    context: Void,
) -> c_int {
    code(|| {
        let asked = info::attributes(&*info);
        ensure(asked.unmet().is_none(), FI_EINVAL)?;
        let parent = Object::<fid_domain>::own(domain);
        let (format, source) = info::source(&*info)?;
        ensure(format == parent.format, FI_EINVAL)?;
        let listen_at = source.filter(|at| at.port() != 0 || format == Format::Socket);
        let flags = [asked.tx.op_flags, asked.rx.op_flags];
        let index =
            parent.control(|domain| Ok(domain.add_endpoint(asked.caps, flags, listen_at)))?;
        let face = fid_ep {
            fid: base(FI_CLASS_EP, context, &BASE),
            ops: &OPS,
            cm: &NAMING,
            msg: &messages::untagged::OPS,
            rma: &rma::OPS,
            tagged: &messages::tagged::OPS,
            atomic: &atomic::OPS,
            collective: &COLLECTIVES,
        };
        Handle::give(face, parent.sibling(index), endpoint)
    })
}

unsafe extern "C" fn close(endpoint: *mut fid) -> c_int {
    code(|| {
        let member = Handle::own(endpoint);
        if let Some(engine) = member.control(|domain| Ok(domain.remove_endpoint(member.index)))? {
            linger(member, engine);
        }
        Handle::free(endpoint)
    })
}

/// Closes the engine's endpoint. The peers that it waits for may be others of the same domain.
fn linger(member: &Member, mut engine: tautline::Endpoint) {
    let began = Instant::now();
    while let Err(Error::TimedOut(_)) = engine.within(TURN, |engine| engine.flush_all())
        && began.elapsed() < LINGER
    {
        let _ = member.control(|domain| {
            domain.progress();
            Ok(())
        });
    }
    engine.set_timeout(Some(Duration::from_secs(1)));
    // A program can do nothing about it now, and MPI would take a failed close for a crash.
    if let Err(error) = engine.close() {
        status::of(&error);
    }
}

unsafe extern "C" fn bind(endpoint: *mut fid, object: *mut fid, flags: u64) -> c_int {
    code(|| {
        let (member, class) = (Handle::own(endpoint), (*object).fclass);
        let other = match class {
            FI_CLASS_EQ => return Ok(()),
            FI_CLASS_AV => Object::<fid_av>::own(object),
            _ => output(object)?,
        };
        ensure(Arc::ptr_eq(&member.gate, &other.gate), FI_EDOMAIN)?;
        member.control(|domain| {
            domain.endpoints[member.index].bind(class, other.index, flags, other.sleeps)?;
            match flags & (FI_REMOTE_READ | FI_REMOTE_WRITE) {
                0 => Ok(()),
                _ => domain.expose_all(member.index),
            }
        })
    })
}

unsafe extern "C" fn control(endpoint: *mut fid, command: c_int, argument: Void) -> c_int {
    let member = Handle::own(endpoint);
    code(|| {
        member.control(|domain| {
            if command == FI_ENABLE {
                return domain.enable(member.index);
            }
            ensure(matches!(command, FI_GETOPSFLAG | FI_SETOPSFLAG), FI_ENOSYS)?;
            let (books, flags) = (
                &mut domain.endpoints[member.index].books,
                argument.cast::<u64>(),
            );
            let side = *flags & (FI_SEND | FI_RECV);
            let (defaults, allowed) = match side {
                FI_SEND => (&mut books.transmit_flags, TRANSMIT_FLAGS),
                FI_RECV => (&mut books.receive_flags, RECEIVE_FLAGS),
                _ => return Err(FI_EINVAL),
            };
            if command == FI_GETOPSFLAG {
                *flags = *defaults;
            } else {
                ensure(*flags & !(side | allowed) == 0, FI_EBADFLAGS)?;
                *defaults = *flags & allowed;
            }
            Ok(())
        })
    })
}

unsafe extern "C" fn cancel(endpoint: *mut fid, context: Void) -> isize {
    post(endpoint.cast(), |session| {
        session.cancel(context);
        Ok(())
    })
}

fn ensure_min_multi_recv(level: c_int, option: c_int) -> Status {
    ensure(
        (level, option) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV),
        FI_ENOPROTOOPT,
    )
}

unsafe extern "C" fn getopt(
    endpoint: *mut fid,
    level: c_int,
    option: c_int,
    to: Void,
    len: *mut usize,
) -> c_int {
    let member = Handle::own(endpoint);
    code(|| {
        ensure_min_multi_recv(level, option)?;
        let value =
            member.control(|domain| Ok(domain.endpoints[member.index].books.min_multi_recv))?;
        ensure(copy_out(&value.to_ne_bytes(), to, len), FI_ETOOSMALL)
    })
}

unsafe extern "C" fn setopt(
    endpoint: *mut fid,
    level: c_int,
    option: c_int,
    from: Bytes,
    len: usize,
) -> c_int {
    let member = Handle::own(endpoint);
    code(|| {
        ensure(
            (level, option) != (FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED),
            FI_EOPNOTSUPP,
        )?;
        ensure_min_multi_recv(level, option)?;
        ensure(len == size_of::<usize>(), FI_EINVAL)?;
        member.control(|domain| {
            domain.endpoints[member.index].books.min_multi_recv =
                from.cast::<usize>().read_unaligned();
            Ok(())
        })
    })
}

unsafe extern "C" fn getname(endpoint: *mut fid, to: Void, len: *mut usize) -> c_int {
    let member = Handle::own(endpoint);
    code(|| {
        let name = member.control(|domain| domain.name(member.index))?;
        let bytes = member.format.write(name).ok_or(FI_EADDRNOTAVAIL)?;
        ensure(copy_out(&bytes, to, len), FI_ETOOSMALL)
    })
}
