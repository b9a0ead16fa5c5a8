//! The functions in libfabric's tables.
//!
//! All of them are unsafe for one reason: they trust their arguments as far as libfabric's manual
//! lets a provider, and no further. An object is one that this provider opened and has not closed,
//! a pointer that the manual requires is valid, and buffers live as long as their operations. So
//! this is the one place where unsafe operations are not justified one by one.
#![allow(unsafe_op_in_unsafe_fn, reason = "see above")]

mod atomic;
mod counter;
mod domain;
mod endpoint;
mod event_queue;
mod fabric;
mod info;
mod messages;
mod poll_set;
mod queue;
mod rma;
mod vector;
mod waiting;

use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tautline::RawBytes;
use tautline_abi::libfabric::*;
use tautline_transport::gate::Gate;

pub use self::fabric::open_fabric;
pub use self::info::getinfo;
use crate::attributes::IOV_LIMIT;
use crate::bell::Bell;
use crate::domain::{Domain, Session};
use crate::name::{Format, Name};
use crate::status::{Status, ensure};

/// What every object of a domain has.
#[derive(Clone)]
struct Member {
    gate: Arc<Gate<Domain>>,
    /// Counts the domain's objects. The progress thread may hold the gate too.
    objects: Arc<()>,
    /// Under `FI_THREAD_DOMAIN` transfers never overlap, and so can be the gate's owner. Control calls
    /// may still come from any thread.
    is_serial: bool,
    index: usize,
    bell: Option<Arc<Bell>>,
    /// Whether the program means to sleep on the bell.
    sleeps: bool,
    /// The API version that the program asked for.
    api: u32,
    format: Format,
}

/// An object: the structure that C sees, and then our own.
#[repr(C)]
struct Object<Face, Own = Member> {
    face: Face,
    own: Own,
}

impl<Face, Own> Object<Face, Own> {
    /// Hands a new object to the program.
    unsafe fn give(face: Face, own: Own, to: *mut *mut Face) -> Status {
        *to = Box::into_raw(Box::new(Self { face, own })).cast();
        Ok(())
    }

    #[inline(always)]
    unsafe fn own<'a, Any>(object: *mut Any) -> &'a Own {
        &(*object.cast::<Self>()).own
    }

    unsafe fn free(object: *mut fid) -> Status {
        drop(Box::from_raw(object.cast::<Self>()));
        Ok(())
    }
}

impl Member {
    /// Another object of the same domain.
    fn sibling(&self, index: usize) -> Self {
        Self {
            index,
            bell: None,
            sleeps: false,
            ..self.clone()
        }
    }

    /// Takes an address vector, a queue or a counter out of its domain.
    fn remove(&self, class: usize) -> Status {
        self.control(|domain| domain.remove_unbound(class, self.index))
    }

    /// The way into the domain for a data transfer call.
    #[inline(always)]
    unsafe fn enter<T>(&self, work: impl FnOnce(&mut Domain) -> Status<T>) -> Status<T> {
        // These stay where they are: moving a guard would cost a stall on every call.
        let (mut entered, mut locked);
        work(if self.is_serial {
            entered = self.gate.enter().ok_or(FI_EOTHER)?;
            &mut entered
        } else {
            locked = self.gate.lock().ok_or(FI_EOTHER)?;
            &mut locked
        })
    }

    /// As [`Member::enter`], but false at once if that would take a lock.
    #[inline(always)]
    unsafe fn try_transfer(&self, work: impl FnOnce(&mut Domain) -> bool) -> bool {
        self.is_serial
            && self.gate.enter().is_some_and(
                #[inline(always)]
                |mut domain| work(&mut domain),
            )
    }

    /// Runs a data transfer call. After a panic the domain refuses every call.
    #[inline(always)]
    unsafe fn transfer<T>(&self, work: impl FnOnce(&mut Domain) -> Status<T>) -> Status<T> {
        self.shield(|| self.enter(work), Err(FI_EOTHER))
    }

    /// Keeps a panic from crossing into C. The hot calls build their arguments inside `work`: a
    /// structure that is stored in parts and then moved whole stalls until every earlier store,
    /// and so the last message, has left the core.
    #[inline(always)]
    fn shield<T>(&self, work: impl FnOnce() -> T, if_panicked: T) -> T {
        #[inline(never)]
        fn apart<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        self.shield_in_place(|| apart(work), if_panicked)
    }

    /// As [`Member::shield`], for work so short that a call would show.
    #[inline(always)]
    fn shield_in_place<T>(&self, work: impl FnOnce() -> T, if_panicked: T) -> T {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
            self.gate.close();
            if_panicked
        })
    }

    /// Runs a control call, which may come from any thread.
    fn control<T>(&self, work: impl FnOnce(&mut Domain) -> Status<T>) -> Status<T> {
        self.shield(
            || work(&mut *self.gate.lock().ok_or(FI_EOTHER)?),
            Err(FI_EOTHER),
        )
    }
}

/// Keeps a panic from crossing into C.
fn guarded<T>(work: impl FnOnce() -> Status<T>) -> Status<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(FI_EOTHER))
}

/// The return value of a call that gives no count.
fn code(work: impl FnOnce() -> Status) -> c_int {
    guarded(work).map_or_else(|error| -error, |()| 0)
}

#[inline(always)]
fn count(status: Status<usize>) -> isize {
    status.map_or_else(|error| -error as isize, |count| count as isize)
}

/// Starts an operation on an endpoint.
#[inline(always)]
unsafe fn post(endpoint: *mut fid_ep, start: impl FnOnce(&mut Session<'_>) -> Status) -> isize {
    let member = Object::<fid_ep>::own(endpoint);
    member.shield(
        #[inline(always)]
        move || {
            count(member.enter(
                #[inline(always)]
                |domain| start(&mut domain.session(member.index)?).map(|()| 0),
            ))
        },
        -FI_EOTHER as isize,
    )
}

/// A buffer. C lets an empty one be null.
#[inline(always)]
fn piece(start: Bytes, len: usize) -> RawBytes {
    let start = if start.is_null() && len == 0 {
        std::ptr::dangling()
    } else {
        start
    };
    RawBytes::new(start.cast(), len)
}

/// Starts an operation on a vector of buffers.
#[inline(always)]
unsafe fn post_vector(
    endpoint: *mut fid_ep,
    (vector, len): (*const iovec, usize),
    start: impl FnOnce(&mut Session<'_>, &[RawBytes]) -> Status,
) -> isize {
    if len > IOV_LIMIT {
        return -FI_EINVAL as isize;
    }
    let mut pieces = [piece(std::ptr::null(), 0); IOV_LIMIT];
    // A call that only peeks may give a count with no vector.
    for (at, to) in pieces
        .iter_mut()
        .enumerate()
        .take(if vector.is_null() { 0 } else { len })
    {
        *to = piece((*vector.add(at)).iov_base, (*vector.add(at)).iov_len);
    }
    post(endpoint, |session| start(session, &pieces[..len.max(1)]))
}

unsafe fn text<'a>(string: *const c_char) -> Option<std::borrow::Cow<'a, str>> {
    (!string.is_null()).then(|| CStr::from_ptr(string).to_string_lossy())
}

/// The address in an `fi_info`, if it has one.
unsafe fn name_at(format: Format, address: Bytes, len: usize) -> Status<Option<Name>> {
    if address.is_null() || len == 0 {
        return Ok(None);
    }
    ensure(len >= format.size(), FI_EINVAL)?;
    let name = format.read(std::slice::from_raw_parts(address.cast(), format.size()));
    name.map(Some).ok_or(FI_EINVAL)
}

/// Copies as much as fits in `*len` bytes, sets that to the whole length, and says if all fitted.
unsafe fn copy_out(bytes: &[u8], to: Void, len: *mut usize) -> bool {
    let room = if to.is_null() { 0 } else { *len };
    if room > 0 {
        std::ptr::copy_nonoverlapping(bytes.as_ptr(), to.cast(), bytes.len().min(room));
    }
    *len = bytes.len();
    bytes.len() <= room
}

/// As [`copy_out`], for a string that is always terminated.
unsafe fn copy_text_out(text: &[u8], to: *mut c_char, len: *mut usize) {
    let room = *len;
    if !copy_out(&[text, &[0]].concat(), to.cast(), len) && room > 0 && !to.is_null() {
        *to.add(room - 1) = 0;
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`. The engine's own words are in the log.
unsafe extern "C" fn describe_error<Queue>(
    _: *mut Queue,
    error: c_int,
    _: Bytes,
    to: *mut c_char,
    mut len: usize,
) -> *const c_char {
    let text = match error {
        FI_ETRUNC => c"The message was longer than its buffer",
        FI_ECONNRESET => c"The peer has exited or closed its endpoint",
        FI_ECANCELED => c"The operation was cancelled",
        FI_ENOMSG => c"No message matches",
        FI_EACCES => c"The peer has no region with this key, range and access",
        _ => c"The operation failed; Tautline's warning on standard error says why",
    };
    copy_text_out(text.to_bytes(), to, &mut len);
    text.as_ptr()
}

unsafe extern "C" fn unsupported() -> isize {
    -FI_ENOSYS as isize
}

unsafe extern "C" fn no_bind(_: *mut fid, _: *mut fid, _: u64) -> c_int {
    -FI_ENOSYS
}

unsafe extern "C" fn no_control(_: *mut fid, _: c_int, _: Void) -> c_int {
    -FI_ENOSYS
}

/// The base table of an object that can only be closed.
const fn closing_with(close: unsafe extern "C" fn(*mut fid) -> c_int) -> fi_ops {
    fi_ops {
        size: size_of::<fi_ops>(),
        close,
        bind: no_bind,
        control: no_control,
        ops_open: unsupported,
    }
}

fn base(fclass: usize, context: Void, ops: &'static fi_ops) -> fid {
    fid {
        fclass,
        context,
        ops,
    }
}
