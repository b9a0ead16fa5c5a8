//! Poll sets.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use tautline_abi::libfabric::*;

use super::waiting::{output, relax};
use super::{Object, base, closing_with, code, count};
use crate::status::{Status, ensure};

type PollSet = Object<fid_poll>;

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
    let parent = Object::<fid_domain>::own(domain);
    code(|| {
        let index = parent.control(|domain| Ok(domain.poll_sets.insert(Vec::new())))?;
        PollSet::give(face, parent.sibling(index), set)
    })
}

unsafe extern "C" fn close(set: *mut fid) -> c_int {
    code(|| {
        let member = PollSet::own(set);
        member.control(|domain| Ok(domain.poll_sets.remove(member.index)))?;
        PollSet::free(set)
    })
}

unsafe fn change(set: *mut fid_poll, object: *mut fid, is_member: bool) -> Status {
    let (member, output) = (PollSet::own(set), output(object)?);
    ensure(Arc::ptr_eq(&member.gate, &output.gate), FI_EDOMAIN)?;
    let entry = (((*object).fclass, output.index), object);
    member.control(|domain| {
        let entries = &mut domain.poll_sets[member.index];
        entries.retain(|other| *other != entry);
        entries.extend(is_member.then_some(entry));
        Ok(())
    })
}

unsafe extern "C" fn poll_add(set: *mut fid_poll, object: *mut fid, _: u64) -> c_int {
    code(|| change(set, object, true))
}

unsafe extern "C" fn poll_del(set: *mut fid_poll, object: *mut fid, _: u64) -> c_int {
    code(|| change(set, object, false))
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut Void, room: c_int) -> c_int {
    let member = PollSet::own(set);
    let mut idle_polls = 0;
    let found = member.transfer(|domain| {
        domain.progress();
        idle_polls = domain.idle_polls;
        let mut found = 0;
        for &((class, index), object) in &domain.poll_sets[member.index] {
            if domain.outputs.is_ready(class, index) && found < room.max(0) as usize {
                *contexts.add(found) = (*object).context;
                found += 1;
            }
        }
        Ok(found)
    });
    relax(idle_polls);
    count(found) as c_int
}
