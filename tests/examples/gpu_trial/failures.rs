//! Mistakes, memory that goes away, peers that die and a GPU that fails.

use std::sync::Arc;

use rustix::process::Signal;
use tautline::cuda::{Device, DeviceBuffer};
use tautline::{Access, Atomic, Denial, Error, Piece};
use tautline_cuda::ipc;
use tautline_tests::endpoints::{eventually, loss, pattern};
use tautline_tests::fuzzing::{mangle_number, seeds};

use crate::memory::{Kind, Memory, SEGMENT, Segments, assert_same, holding, library};
use crate::side::Side;
use crate::transfers::swap_windows;

const LEN: usize = 1 << 20;

pub fn misuse(_: &mut Side) {
    let (host, buffer) = (vec![0u8; 64], holding(&[0; 64]));
    let refusal = |address, len| {
        // SAFETY: no buffer comes of these.
        unsafe { DeviceBuffer::from_raw(address, len, ()) }
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(host.as_ptr().addr() as u64, 64).contains("not in GPU memory"));
    assert!(refusal(buffer.address() + 8, 1 << 30).contains("has 56 bytes"));
    assert!(
        Device::open(999)
            .unwrap_err()
            .to_string()
            .contains("no GPU 999")
    );
    let why = Device::open(0).unwrap().alloc(1 << 45).unwrap_err();
    assert!(why.to_string().contains("out of memory"), "{why}");
}

pub fn denials(side: &mut Side) {
    let (window, buffer) = (Memory::new(Kind::Plain, LEN), holding(&pattern(1, LEN)));
    let (key, theirs) = swap_windows(side, &window, Access::ReadWrite);
    let (other, read_only) = swap_windows(side, &window, Access::Read);
    let denial = |outcome: Result<_, _>| match outcome {
        Err(Error::Denied(denial)) => denial,
        other => panic!("it should be denied, but: {other:?}"),
    };
    // The second time, the windows are known.
    for _ in 0..2 {
        let atomic = side.attempt(|it, _| it.post_atomic(theirs.at(5), Atomic::Add(1u64)));
        assert_eq!(denial(atomic), Denial::DeviceAtomic);
        let past_end = side.attempt(|it, _| it.post_put(theirs.at(1), buffer.clone()));
        assert_eq!(denial(past_end), Denial::Range { window: LEN as u64 });
        assert_eq!(
            denial(side.attempt(|it, _| it.post_put(read_only, buffer.clone()))),
            Denial::Access
        );
        let outside = [Piece {
            local: LEN - 1,
            remote: 0,
            len: 2,
        }];
        let outside =
            side.attempt(|it, _| it.post_put_pieces(theirs, buffer.clone(), outside, None));
        assert!(matches!(outside, Err(Error::Invalid(_))));
        side.run(|it, _| it.post_get(theirs, holding(&[0; 8])));
    }
    side.meet();
    side.endpoint.revoke(key);
    side.endpoint.revoke(other);
    side.meet();
    assert_eq!(
        denial(side.attempt(|it, _| it.post_put(theirs, buffer.clone()))),
        Denial::Key
    );
    side.meet();
    window.assert_holds(&vec![0; LEN], "a window that denied everything");
}

/// Foreign memory's owner is kept for as long as anything can touch that memory, and no longer.
pub fn owners(side: &mut Side) {
    let (memory, owner) = (holding(&pattern(1, LEN)), Arc::new(()));
    let wrap = || {
        // SAFETY: the owner has a handle to the memory.
        unsafe { DeviceBuffer::from_raw(memory.address(), LEN, (memory.clone(), owner.clone())) }
            .unwrap()
    };
    let send = side.endpoint.post_send(side.peer, 1, wrap());
    side.endpoint.detach(send);
    let (key, theirs) = swap_windows(side, &Memory::Device(wrap()), Access::Read);
    assert_eq!(Arc::strong_count(&owner), 3);
    side.meet();
    let into = holding(&vec![0; LEN]);
    side.run(|it, _| it.post_recv(1, into.clone()));
    side.run(|it, _| it.post_get(theirs, into.clone()));
    side.meet();
    side.endpoint.revoke(key);
    eventually(|| {
        side.endpoint.progress();
        (Arc::strong_count(&owner) == 1).then_some(())
    });
}

/// Memory that is freed, or unmapped in part, gives way to other memory at the same address.
pub fn reuse(side: &mut Side) {
    const LEN: usize = 2 * SEGMENT;
    let into = holding(&vec![0; LEN]);
    let carry = |side: &mut Side, buffer: DeviceBuffer, round| {
        let bytes = pattern(round, LEN);
        buffer.write(0, &bytes).unwrap();
        let (key, theirs) = swap_windows(side, &Memory::Device(buffer.clone()), Access::Read);
        let send = side.endpoint.post_send(side.peer, 1, buffer);
        side.run(|it, _| it.post_recv(1, into.clone()));
        assert_same(&into.to_vec().unwrap(), &bytes, ("a message", round));
        side.done(send);
        side.run(|it, _| it.post_get(theirs, into.clone()));
        assert_same(&into.to_vec().unwrap(), &bytes, ("a get", round));
        side.meet();
        side.endpoint.revoke(key);
    };
    let (mut last, mut repeats) = (0, 0);
    let has_repeated = (0..100).any(|round| {
        let buffer = Device::open(0).unwrap().alloc(LEN).unwrap();
        repeats += usize::from(std::mem::replace(&mut last, buffer.address()) == buffer.address());
        carry(side, buffer, round);
        side.swap(repeats).min(repeats) >= 2
    });
    assert!(has_repeated, "no address was used again");
    let segments = Arc::new(Segments::new(LEN, true));
    for round in 100..103 {
        eventually(|| (Arc::strong_count(&segments) == 1).then_some(()));
        segments.replace(SEGMENT);
        // SAFETY: no segment is replaced while a buffer has the owner.
        let buffer = unsafe { DeviceBuffer::from_raw(segments.start, LEN, segments.clone()) };
        carry(side, buffer.unwrap(), round);
    }
}

/// A wrong IPC key reaches nothing, or nothing outside the allocation that was granted.
pub fn mangled_keys(side: &mut Side) {
    if side.path != "ipc" {
        return;
    }
    let buffer = holding(&pattern(1, LEN));
    let grant = ipc::grant(&buffer).unwrap();
    let mut right = grant.key();
    (right.index, right.key) = (side.swap(right.index), side.swap(right.key));
    (right.address, right.extra[0]) = (side.swap(right.address), side.swap(right.extra[0]));
    for seed in seeds(0..500) {
        let (rng, mut key) = (&mut fastrand::Rng::with_seed(seed), right);
        match rng.u8(..4) {
            0 => key.index = mangle_number(rng, key.index.into()) as u32,
            1 => key.key = mangle_number(rng, key.key),
            2 => key.address = mangle_number(rng, key.address),
            _ => key.extra[1] = mangle_number(rng, key.extra[1]),
        }
        let reach = ipc::reach(key, &buffer).unwrap();
        let is_granted = (key.index, key.key) == (right.index, right.key);
        assert_eq!(reach.is_some(), is_granted, "seed {seed}");
        let (offset, len) = (mangle_number(rng, 0), mangle_number(rng, 1) as usize);
        if let Some(address) = reach.as_ref().and_then(|it| it.address_of(offset, len)) {
            // SAFETY: it only checks that the range is in one allocation, and is never used.
            let range = unsafe { DeviceBuffer::from_raw(address, len, ()) };
            assert!(len == 0 || range.is_ok(), "seed {seed}");
        }
    }
    side.meet();
}

pub fn killed(side: &mut Side) {
    let buffer = holding(&pattern(1, LEN));
    let (_, theirs) = swap_windows(side, &Memory::Device(buffer.clone()), Access::ReadWrite);
    // The link usually tells of the death first, so a mapping's own guard is tried by itself.
    let grant = ipc::grant(&buffer).unwrap();
    let mut key = grant.key();
    (key.index, key.key) = (side.swap(key.index), side.swap(key.key));
    key.extra[0] = side.swap(key.extra[0]);
    if !side.is_first {
        let _ = side.endpoint.post_send(side.peer, 1, buffer);
        // Nothing more is said on the line.
        return side.meet();
    }
    side.run(|it, _| it.post_get(theirs, buffer.clone()));
    let claim = side.endpoint.claim(1).unwrap();
    let reach = (side.path == "ipc").then(|| ipc::reach(key, &buffer).unwrap().unwrap());
    assert!(reach.as_ref().is_none_or(ipc::Reach::is_alive));
    side.signal(Signal::KILL);
    assert!(!reach.is_some_and(|reach| reach.is_alive()));
    let tickets = [
        side.endpoint.post_get(theirs, buffer.clone()),
        side.endpoint.post_put(theirs, buffer.clone()),
        side.endpoint.post_claimed(claim, buffer),
    ];
    for ticket in tickets {
        loss(side.outcome(ticket));
    }
}

/// When one side's copies fail, no operation hangs or succeeds with wrong bytes, and the next works.
pub fn faults(side: &mut Side) {
    const LEN: usize = 2 << 20;
    // SAFETY: that is the function's type.
    let fail_after: unsafe extern "C" fn(i64) =
        unsafe { library().function("cuda_model_fail_after") }.unwrap();
    // SAFETY: it takes any number.
    let fail_after = |copies| unsafe { fail_after(copies) };
    let (buffer, mut failures) = (holding(&vec![0; LEN]), 0);
    let (_, theirs) = swap_windows(side, &Memory::Device(buffer.clone()), Access::ReadWrite);
    let cases = [(100, 0), (40_000, 0), (LEN, 0), (LEN, 5), (LEN, -1)];
    for (len, copies) in cases {
        for (number, operation) in (0..6).zip(["send", "put", "get"].into_iter().cycle()) {
            let (bytes, part) = (pattern(number, len), buffer.slice(0..len));
            let is_source = side.is_first == (operation != "get");
            part.write(
                0,
                &if is_source {
                    bytes.clone()
                } else {
                    vec![0; len]
                },
            )
            .unwrap();
            fail_after(if side.is_first == (number < 3) {
                copies
            } else {
                -1
            });
            side.meet();
            let (outcome, receive) = match (side.is_first, operation) {
                (true, "send") => (
                    side.attempt(|it, to| it.post_send(to, 1, part.clone()))
                        .map(drop),
                    None,
                ),
                (true, "put") => (
                    side.attempt(|it, _| it.post_put(theirs, part.clone()))
                        .map(drop),
                    None,
                ),
                (true, _) => (
                    side.attempt(|it, _| it.post_get(theirs, part.clone()))
                        .map(drop),
                    None,
                ),
                (false, _) => (
                    Ok(()),
                    (operation == "send").then(|| side.endpoint.post_recv(1, part.clone())),
                ),
            };
            let mut is_sound = side.swap(outcome.is_ok()) && outcome.is_ok();
            if let Some(receive) = receive {
                match is_sound {
                    true => is_sound = side.outcome(receive).is_ok(),
                    false => side.endpoint.abandon(receive),
                }
            }
            is_sound &= side.swap(is_sound);
            fail_after(-1);
            assert!(is_sound || copies >= 0, "{outcome:?}");
            failures += usize::from(!is_sound);
            if is_sound {
                assert_same(&part.to_vec().unwrap(), &bytes, (operation, len, copies));
            }
        }
    }
    assert!(failures >= 9, "only {failures} operations failed");
}

/// The route says why the driver would not map the peer's memory.
pub fn refusal(side: &mut Side) {
    get_is_staged(side, "mapping the peer's GPU memory");
}

/// The same, for memory that the NIC will not register.
pub fn nic_refusal(side: &mut Side) {
    get_is_staged(side, "the NIC refused its dma-buf");
}

fn get_is_staged(side: &mut Side, why: &str) {
    let buffer = holding(&pattern(1, LEN));
    let (_, theirs) = swap_windows(side, &Memory::Device(buffer.clone()), Access::Read);
    side.run(|it, _| it.post_get(theirs, buffer.clone()));
    side.meet();
    let route = side.endpoint.device_route(side.peer, &buffer).unwrap();
    let path = route.device_path.unwrap().to_string();
    assert!(path.starts_with("staged") && path.contains(why), "{path}");
}
