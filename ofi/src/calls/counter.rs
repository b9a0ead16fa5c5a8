//! Counters.

use std::ffi::c_int;

use tautline_abi::libfabric::*;

use super::waiting::{Deadline, answer_wait_query, relax};
use super::{Object, base, closing_with, code};
use crate::domain::{Counter, Domain};
use crate::status::ensure;

type Handle = Object<fid_cntr>;

static BASE: fi_ops = fi_ops {
    control,
    ..closing_with(close)
};
static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read,
    readerr,
    add,
    set,
    wait,
    adderr,
    seterr,
};

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cntr_attr,
    counter: *mut *mut fid_cntr,
    context: Void,
) -> c_int {
    code(|| {
        ensure((*attributes).events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
        ensure((*attributes).flags == 0, FI_EINVAL)?;
        let kind = (*attributes).wait_obj;
        let add = |domain: &mut Domain| domain.outputs.counters.insert(Counter::default());
        let mut member = Object::<fid_domain>::own(domain).add_waitable(kind, add)?;
        // MPICH always binds a counter with FI_WAIT_UNSPEC. Naps serve that, and spare every
        // sender the cost of waking this endpoint.
        member.sleeps = kind == FI_WAIT_FD;
        let face = fid_cntr {
            fid: base(FI_CLASS_CNTR, context, &BASE),
            ops: &OPS,
        };
        Handle::give(face, member, counter)
    })
}

unsafe extern "C" fn close(counter: *mut fid) -> c_int {
    code(|| {
        Handle::own(counter).remove(FI_CLASS_CNTR)?;
        Handle::free(counter)
    })
}

unsafe extern "C" fn control(counter: *mut fid, command: c_int, argument: Void) -> c_int {
    code(|| answer_wait_query(Handle::own(counter).bell.as_deref(), command, argument))
}

unsafe fn poll(counter: *mut fid_cntr) -> Counter {
    let member = Handle::own(counter);
    let polled = member.transfer(|domain| {
        domain.progress();
        let counter = &mut domain.outputs.counters[member.index];
        counter.is_fresh = false;
        Ok((*counter, domain.idle_polls))
    });
    // A domain that a panic has broken shows as an error, so that nobody waits on it for ever.
    let broken = Counter {
        failed: u64::MAX,
        ..Counter::default()
    };
    let (counter, idle_polls) = polled.unwrap_or((broken, 0));
    relax(idle_polls);
    counter
}

unsafe extern "C" fn read(counter: *mut fid_cntr) -> u64 {
    poll(counter).done
}

unsafe extern "C" fn readerr(counter: *mut fid_cntr) -> u64 {
    poll(counter).failed
}

unsafe fn change(counter: *mut fid_cntr, apply: impl FnOnce(&mut Counter)) -> c_int {
    let member = Handle::own(counter);
    code(|| {
        member.control(|domain| {
            let counter = &mut domain.outputs.counters[member.index];
            apply(counter);
            counter.is_fresh = true;
            domain.rouse();
            Ok(())
        })
    })
}

unsafe extern "C" fn add(counter: *mut fid_cntr, value: u64) -> c_int {
    change(counter, |counter| {
        counter.done = counter.done.wrapping_add(value)
    })
}

unsafe extern "C" fn set(counter: *mut fid_cntr, value: u64) -> c_int {
    change(counter, |counter| counter.done = value)
}

unsafe extern "C" fn adderr(counter: *mut fid_cntr, value: u64) -> c_int {
    change(counter, |counter| {
        counter.failed = counter.failed.wrapping_add(value)
    })
}

unsafe extern "C" fn seterr(counter: *mut fid_cntr, value: u64) -> c_int {
    change(counter, |counter| counter.failed = value)
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    let member = Handle::own(counter);
    let look = || member.transfer(|domain| Ok(domain.outputs.counters[member.index]));
    code(|| {
        let before = look()?;
        let is_over = |now: &Counter| now.done >= threshold || now.failed != before.failed;
        let deadline = Deadline::after(timeout);
        ensure(
            member.wait(&deadline, |all| is_over(&all.counters[member.index]))?,
            FI_ETIMEDOUT,
        )?;
        ensure(look()?.done >= threshold, FI_EAVAIL)
    })
}
