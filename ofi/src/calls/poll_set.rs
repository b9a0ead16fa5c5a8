//! Poll sets.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use tautline_ofi_abi::*;

use super::waiting::{output, relax};
use super::{Member, Object, base, closing_with, code, count};
use crate::status::{Status, ensure};

/// The set's domain, and its queues and counters.
type PollSet = Object<fid_poll, (Member, Mutex<Vec<*mut fid>>)>;

static BASE: fi_ops = closing_with(close);
static OPS: fi_ops_poll = fi_ops_poll {
    size: size_of::<fi_ops_poll>(),
    poll,
    poll_add,
    poll_del,
};

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    _: Void,
    set: *mut *mut fid_poll,
) -> c_int {
    let face = fid_poll {
        fid: base(FI_CLASS_POLL, null_mut(), &BASE),
        ops: &OPS,
    };
    let member = Object::<fid_domain>::own(domain).sibling(0);
    code(|| PollSet::give(face, (member, Mutex::default()), set))
}

unsafe extern "C" fn close(set: *mut fid) -> c_int {
    code(|| PollSet::free(set))
}

unsafe fn change(set: *mut fid_poll, object: *mut fid, is_member: bool) -> Status {
    let (member, objects) = PollSet::own(set);
    ensure(Arc::ptr_eq(&member.gate, &output(object)?.gate), FI_EDOMAIN)?;
    let mut objects = objects.lock().map_err(|_| FI_EOTHER)?;
    objects.retain(|other| *other != object);
    objects.extend(is_member.then_some(object));
    Ok(())
}

unsafe extern "C" fn poll_add(set: *mut fid_poll, object: *mut fid, _: u64) -> c_int {
    code(|| change(set, object, true))
}

unsafe extern "C" fn poll_del(set: *mut fid_poll, object: *mut fid, _: u64) -> c_int {
    code(|| change(set, object, false))
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut Void, room: c_int) -> c_int {
    let (member, objects) = PollSet::own(set);
    let mut idle_polls = 0;
    let found = member.transfer(|domain| {
        domain.progress();
        idle_polls = domain.idle_polls;
        let mut found = 0;
        for &object in objects.lock().map_err(|_| FI_EOTHER)?.iter() {
            let is_ready = domain
                .outputs
                .is_ready((*object).fclass, output(object)?.index);
            if is_ready && found < room.max(0) as usize {
                *contexts.add(found) = (*object).context;
                found += 1;
            }
        }
        Ok(found)
    });
    relax(idle_polls);
    count(found) as c_int
}
