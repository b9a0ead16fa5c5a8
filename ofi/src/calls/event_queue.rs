//! Event queues. RDM endpoints raise no events, so one holds only what the program writes to it.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard};

use tautline_abi::libfabric::*;

use super::waiting::{Deadline, answer_wait_query};
use super::{Object, base, closing_with, code, count, describe_error, guarded};
use crate::bell::Bell;
use crate::status::{Status, ensure};

type Queued = VecDeque<(u32, Vec<u8>)>;

struct Events {
    /// The bell rings for as long as there are any.
    queued: Mutex<Queued>,
    bell: Option<Arc<Bell>>,
    is_writable: bool,
}

impl Events {
    fn lock(&self) -> Status<MutexGuard<'_, Queued>> {
        self.queued.lock().map_err(|_| FI_EOTHER)
    }
}

type EventQueue = Object<fid_eq, Events>;

static BASE: fi_ops = fi_ops {
    control,
    ..closing_with(close)
};
static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read,
    readerr,
    write,
    sread,
    strerror: describe_error,
};

pub(super) unsafe extern "C" fn open(
    _: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    queue: *mut *mut fid_eq,
    context: Void,
) -> c_int {
    code(|| {
        let events = Events {
            queued: Mutex::default(),
            bell: Bell::of_kind((*attributes).wait_obj)?,
            is_writable: (*attributes).flags & FI_WRITE != 0,
        };
        let face = fid_eq {
            fid: base(FI_CLASS_EQ, context, &BASE),
            ops: &OPS,
        };
        EventQueue::give(face, events, queue)
    })
}

unsafe extern "C" fn close(queue: *mut fid) -> c_int {
    code(|| EventQueue::free(queue))
}

unsafe extern "C" fn control(queue: *mut fid, command: c_int, argument: Void) -> c_int {
    code(|| answer_wait_query(EventQueue::own(queue).bell.as_deref(), command, argument))
}

pub(super) unsafe fn arm(queue: *mut fid) -> Status<bool> {
    Ok(EventQueue::own(queue).lock()?.is_empty())
}

unsafe extern "C" fn read(
    queue: *mut fid_eq,
    event: *mut u32,
    to: Void,
    len: usize,
    flags: u64,
) -> isize {
    count(guarded(|| {
        let events = EventQueue::own(queue);
        let mut queued = events.lock()?;
        let (kind, bytes) = queued.front().ok_or(FI_EAGAIN)?;
        let size = bytes.len();
        ensure(size <= len, FI_ETOOSMALL)?;
        *event = *kind;
        std::ptr::copy_nonoverlapping(bytes.as_ptr(), to.cast(), size);
        if flags & FI_PEEK == 0 {
            queued.pop_front();
        }
        if let Some(bell) = events.bell.as_ref().filter(|_| queued.is_empty()) {
            bell.hush();
        }
        Ok(size)
    }))
}

unsafe extern "C" fn readerr(_: *mut fid_eq, _: Void, _: u64) -> isize {
    -FI_EAGAIN as isize
}

unsafe extern "C" fn write(
    queue: *mut fid_eq,
    event: u32,
    from: Bytes,
    len: usize,
    _: u64,
) -> isize {
    count(guarded(|| {
        let events = EventQueue::own(queue);
        ensure(events.is_writable, FI_EINVAL)?;
        let from = super::piece(from, len);
        let mut queued = events.lock()?;
        queued.push_back((event, std::slice::from_raw_parts(from.start, len).to_vec()));
        events.bell.iter().for_each(|bell| bell.ring());
        Ok(len)
    }))
}

unsafe extern "C" fn sread(
    queue: *mut fid_eq,
    event: *mut u32,
    to: Void,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    let Some(bell) = &EventQueue::own(queue).bell else {
        return -FI_ENOSYS as isize;
    };
    let deadline = Deadline::after(timeout);
    loop {
        let result = read(queue, event, to, len, flags);
        match deadline.left() {
            Some(left) if result == -FI_EAGAIN as isize => bell.sleep(left),
            _ => return result,
        }
    }
}
