//! The fabric, which holds nothing of its own.

use std::ffi::c_int;

use tautline_abi::libfabric::*;

use super::waiting::output;
use super::{Object, base, closing_with, code, domain, event_queue, unsupported};
use crate::status::ensure;

type Fabric = Object<fid_fabric, ()>;

static BASE: fi_ops = closing_with(close);
static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: domain::open,
    passive_ep: unsupported,
    eq_open: event_queue::open,
    wait_open: unsupported,
    trywait,
};

pub unsafe extern "C" fn open_fabric(
    attributes: *mut fi_fabric_attr,
    fabric: *mut *mut fid_fabric,
    context: Void,
) -> c_int {
    let face = fid_fabric {
        fid: base(FI_CLASS_FABRIC, context, &BASE),
        ops: &OPS,
        api_version: (*attributes).api_version,
    };
    code(|| Fabric::give(face, (), fabric))
}

unsafe extern "C" fn close(fabric: *mut fid) -> c_int {
    code(|| Fabric::free(fabric))
}

unsafe extern "C" fn trywait(_: *mut fid_fabric, objects: *mut *mut fid, count: c_int) -> c_int {
    code(|| {
        (0..count.max(0) as usize).try_for_each(|at| {
            let object = *objects.add(at);
            let may_sleep = match (*object).fclass {
                FI_CLASS_EQ => event_queue::arm(object),
                class => output(object)?.arm(class),
            };
            ensure(may_sleep?, FI_EAGAIN)
        })
    })
}
