//! `../library.h` on iceoryx2's publish and subscribe, with a service for each direction.
//!
//! The transport "copy" moves each message into a loaned sample and out of the received one, so it
//! does the others' work. "in-place" moves only the two ends that carry the round's number.

use std::error::Error;
use std::ffi::{CStr, c_char};
use std::{process, ptr};

use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::publish_subscribe::PortFactory;

/// As in `library.h`.
const STREAM_DEPTH: usize = 64;
const STAMP: usize = size_of::<u64>();

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Rank {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Option<Subscriber<ipc::Service, [u8], ()>>,
    node: Node<ipc::Service>,
    in_place: bool,
    receives: Vec<(*mut u8, usize)>,
}

static mut RANK: *mut Rank = ptr::null_mut();

/// # Safety
///
/// The library must be started, and only one thread may call it.
unsafe fn rank<'a>() -> &'a mut Rank {
    // SAFETY: `library_start` set it, and each call keeps the reference to itself.
    unsafe { &mut *RANK }
}

fn must<T>(action: &str, attempt: impl FnOnce() -> Result<T>) -> T {
    attempt().unwrap_or_else(|error| {
        eprintln!("iceoryx2 cannot {action}: {error}");
        process::exit(1)
    })
}

/// The service that the process `publisher` sends on. It holds a whole stream, so none waits.
fn service(
    node: &Node<ipc::Service>,
    publisher: u32,
) -> Result<PortFactory<ipc::Service, [u8], ()>> {
    let name = ServiceName::new(&format!("comparison/{publisher}"))?;
    let service = (node.service_builder(&name).publish_subscribe::<[u8]>())
        .max_publishers(1)
        .max_subscribers(1)
        .history_size(0)
        .enable_safe_overflow(false)
        .subscriber_max_buffer_size(STREAM_DEPTH);
    Ok(service.open_or_create()?)
}

/// # Safety
///
/// Both must be valid for `length` bytes, which is at least a stamp, and must not overlap.
unsafe fn transfer(from: *const u8, to: *mut u8, length: usize, in_place: bool) {
    // SAFETY: every range is within `length`.
    unsafe {
        if in_place {
            for offset in [0, length - STAMP] {
                ptr::copy_nonoverlapping(from.add(offset), to.add(offset), STAMP);
            }
        } else {
            ptr::copy_nonoverlapping(from, to, length);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn library_start(
    transport: *const c_char,
    longest: usize,
    own: *mut u32,
    _needs: u32,
) {
    // SAFETY: it is one of the program's arguments.
    let in_place = unsafe { CStr::from_ptr(transport) } == c"in-place";
    set_log_level(LogLevel::Error);
    let rank = must("start", || {
        let mut config = Config::default();
        // It syncs its files, which on a disk would take longer than a run.
        config
            .global
            .set_root_path(&Path::new(b"/dev/shm/iceoryx2")?);
        let node = (NodeBuilder::new().config(&config))
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create::<ipc::Service>()?;
        let publisher = (service(&node, process::id())?.publisher_builder())
            .initial_max_slice_len(longest)
            .create()?;
        Ok(Rank {
            publisher,
            subscriber: None,
            node,
            in_place,
            receives: Vec::new(),
        })
    });
    // SAFETY: an address has room for the number, and there is one thread.
    unsafe {
        own.write_unaligned(process::id());
        RANK = Box::into_raw(Box::new(rank));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn library_connect(other: *const u32) {
    // SAFETY: the other rank's `library_start` wrote the address, and ours has returned.
    let (rank, other) = unsafe { (rank(), other.read_unaligned()) };
    let subscribe = || Ok(service(&rank.node, other)?.subscriber_builder().create()?);
    rank.subscriber = Some(must("subscribe", subscribe));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn library_stop() {
    // SAFETY: `library_start` made the box, and no call follows this one.
    drop(unsafe { Box::from_raw(RANK) });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn library_post_send(message: *const u8, length: usize, _tag: u64) {
    // SAFETY: measure.c has one thread, and has started the library.
    let rank = unsafe { rank() };
    must("send", || {
        let mut sample = rank.publisher.loan_slice_uninit(length)?;
        let payload = sample.payload_mut().as_mut_ptr().cast();
        // SAFETY: both have `length` bytes. Those left out in place are mapped, and never read.
        let sample = unsafe {
            transfer(message, payload, length, rank.in_place);
            sample.assume_init()
        };
        Ok(sample.send()?)
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn library_post_receive(buffer: *mut u8, length: usize, _tag: u64) {
    // SAFETY: as in `library_post_send`.
    unsafe { rank() }.receives.push((buffer, length));
}

/// A sample needs no help from its sender once it is sent.
#[unsafe(no_mangle)]
extern "C" fn library_poll() {}

#[unsafe(no_mangle)]
unsafe extern "C" fn library_drain() {
    // SAFETY: as in `library_post_send`.
    let rank = unsafe { rank() };
    let subscriber = rank.subscriber.as_ref().expect("the rank has connected");
    for (buffer, length) in rank.receives.drain(..) {
        let sample = loop {
            if let Some(sample) = must("receive", || Ok(subscriber.receive()?)) {
                break sample;
            }
        };
        assert_eq!(sample.len(), length, "a message has the wrong length");
        // SAFETY: both have `length` bytes, and the buffer is lent until this call returns.
        unsafe { transfer(sample.as_ptr(), buffer, length, rank.in_place) };
    }
}
