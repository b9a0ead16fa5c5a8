//! Completion queues.

use std::ffi::c_int;
use std::mem::{offset_of, transmute_copy};
use std::ptr::null_mut;

use tautline_abi::libfabric::*;

use super::waiting::{Deadline, answer_wait_query, relax};
use super::{Member, Object, base, closing_with, code, count, describe_error, guarded};
use crate::domain::{Domain, Entries, Entry, Reader};
use crate::status::{Status, ensure};

type Queue = Object<fid_cq>;

static BASE: fi_ops = fi_ops {
    control,
    ..closing_with(close)
};
static CONTEXT: fi_ops_cq = table::<fi_cq_entry>();
static MESSAGE: fi_ops_cq = table::<fi_cq_msg_entry>();
static DATA: fi_ops_cq = table::<fi_cq_data_entry>();
static TAGGED: fi_ops_cq = table::<fi_cq_tagged_entry>();

const fn table<Format>() -> fi_ops_cq {
    fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: read::<Format>,
        readfrom: readfrom::<Format>,
        readerr,
        sread: sread::<Format>,
        sreadfrom: sreadfrom::<Format>,
        signal,
        strerror: describe_error,
    }
}

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    queue: *mut *mut fid_cq,
    context: Void,
) -> c_int {
    code(|| {
        let ops = match (*attributes).format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => &CONTEXT,
            FI_CQ_FORMAT_MSG => &MESSAGE,
            FI_CQ_FORMAT_DATA => &DATA,
            FI_CQ_FORMAT_TAGGED => &TAGGED,
            _ => return Err(FI_ENOSYS),
        };
        let kind = (*attributes).wait_obj;
        let add = |domain: &mut Domain| domain.outputs.queues.insert(Entries::default());
        let mut member = Object::<fid_domain>::own(domain).add_waitable(kind, add)?;
        member.sleeps = matches!(kind, FI_WAIT_UNSPEC | FI_WAIT_FD);
        Queue::give(
            fid_cq {
                fid: base(FI_CLASS_CQ, context, &BASE),
                ops,
            },
            member,
            queue,
        )
    })
}

unsafe extern "C" fn close(queue: *mut fid) -> c_int {
    code(|| {
        Queue::own(queue).remove(FI_CLASS_CQ)?;
        Queue::free(queue)
    })
}

unsafe extern "C" fn control(queue: *mut fid, command: c_int, argument: Void) -> c_int {
    code(|| answer_wait_query(Queue::own(queue).bell.as_deref(), command, argument))
}

/// The program's array of entries. Whoever makes one vouches for its `room`.
struct Array<Format> {
    queue: usize,
    start: *mut Format,
    room: usize,
    filled: usize,
}

impl<Format> Reader for Array<Format> {
    #[inline(always)]
    fn queue(&self) -> usize {
        self.queue
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.filled < self.room
    }

    #[inline(always)]
    fn push(&mut self, entry: fi_cq_tagged_entry) {
        assert!(self.has_room());
        // SAFETY: the place is inside the array, and every format is a prefix of the tagged one.
        unsafe {
            self.start
                .add(self.filled)
                .write_unaligned(transmute_copy(&entry))
        };
        self.filled += 1;
    }
}

#[inline(always)]
unsafe fn take<Format>(
    member: &Member,
    to: Void,
    room: usize,
    sources: *mut fi_addr_t,
) -> Status<usize> {
    let mut idle_polls = 0;
    let taken = member.enter(
        #[inline(always)]
        |domain| {
            let queue = member.index;
            let mut array = Array::<Format> {
                queue,
                start: to.cast(),
                room,
                filled: 0,
            };
            if room == 0 || domain.outputs.queues[queue].is_empty() {
                match sources.is_null() {
                    true => domain.progress_for(&mut array),
                    false => domain.progress(),
                }
            }
            loop {
                let entries = &mut domain.outputs.queues[queue];
                let entry = match entries.front() {
                    Some(entry) if entry.error == 0 && array.has_room() => entry,
                    _ if array.filled > 0 => return Ok(array.filled),
                    Some(entry) => return ensure(entry.error == 0, FI_EAVAIL).map(|()| 0),
                    None => break,
                };
                let (at, source) = (array.filled, entry.source);
                array.push(entry.tagged);
                entries.pop();
                if !sources.is_null() {
                    let source = source.and_then(|source| domain.source(source));
                    *sources.add(at) = source.unwrap_or(FI_ADDR_NOTAVAIL);
                }
            }
            idle_polls = domain.idle_polls;
            Err(FI_EAGAIN)
        },
    );
    if taken == Err(FI_EAGAIN) {
        relax(idle_polls);
    }
    taken
}

unsafe extern "C" fn read<Format>(queue: *mut fid_cq, to: Void, room: usize) -> isize {
    let member = Queue::own(queue);
    let run = move || count(take::<Format>(member, to, room, null_mut()));
    member.shield(run, -FI_EOTHER as isize)
}

unsafe extern "C" fn readfrom<Format>(
    queue: *mut fid_cq,
    to: Void,
    room: usize,
    sources: *mut fi_addr_t,
) -> isize {
    let member = Queue::own(queue);
    let run = move || count(take::<Format>(member, to, room, sources));
    member.shield(run, -FI_EOTHER as isize)
}

unsafe extern "C" fn sread<Format>(
    queue: *mut fid_cq,
    to: Void,
    room: usize,
    condition: Bytes,
    timeout: c_int,
) -> isize {
    sreadfrom::<Format>(queue, to, room, null_mut(), condition, timeout)
}

/// A threshold is only a hint, so it returns with the first entry.
unsafe extern "C" fn sreadfrom<Format>(
    queue: *mut fid_cq,
    to: Void,
    room: usize,
    sources: *mut fi_addr_t,
    _condition: Bytes,
    timeout: c_int,
) -> isize {
    let member = Queue::own(queue);
    let deadline = Deadline::after(timeout);
    loop {
        let waited = guarded(|| member.wait(&deadline, |all| !all.queues[member.index].is_empty()));
        let taken = waited.map_or_else(
            |error| -error as isize,
            |_| readfrom::<Format>(queue, to, room, sources),
        );
        // Another thread may have taken the entry.
        if taken != -FI_EAGAIN as isize || waited != Ok(true) {
            return taken;
        }
    }
}

unsafe extern "C" fn readerr(queue: *mut fid_cq, to: *mut fi_cq_err_entry, _: u64) -> isize {
    let member = Queue::own(queue);
    count(member.transfer(|domain| {
        let entries = &mut domain.outputs.queues[member.index];
        let Entry {
            tagged,
            source,
            error,
            overflow,
        } = *entries
            .front()
            .filter(|entry| entry.error != 0)
            .ok_or(FI_EAGAIN)?;
        entries.pop();
        const { assert!(offset_of!(fi_cq_err_entry, olen) == size_of::<fi_cq_tagged_entry>()) };
        to.cast::<fi_cq_tagged_entry>().write(tagged);
        ((*to).olen, (*to).err, (*to).prov_errno) = (overflow, error, error);
        // The entry ends where the program's release of libfabric ends it.
        if member.api >= version(1, 5) {
            (*to).err_data_size = 0;
        }
        if member.api >= version(1, 20) {
            let source = source.and_then(|source| domain.source(source));
            *to.byte_add(CQ_ERR_SRC_ADDR).cast() = source.unwrap_or(FI_ADDR_NOTAVAIL);
        }
        Ok(1)
    }))
}

unsafe extern "C" fn signal(queue: *mut fid_cq) -> c_int {
    code(|| {
        Queue::own(queue)
            .bell
            .as_ref()
            .map(|bell| bell.signal())
            .ok_or(FI_ENOSYS)
    })
}
