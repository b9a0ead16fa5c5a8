//! Regions, library memory, and operations of many pieces.

use std::collections::HashSet;

use tautline::{
    Access, Atomic, Completion, Endpoint, Error, Filter, Label, Piece, Region, SharedBuffer,
    Target, Ticket,
};
use tautline_tests::endpoints::{carry, eventually, manual, open, pattern, providers};
use tautline_tests::process::{Child, Line};

fn complete(endpoint: &mut Endpoint, ticket: Ticket, other: &mut Endpoint) -> Completion {
    eventually(|| {
        other.progress();
        endpoint.test(ticket)
    })
}

/// Opens a window, and uses it once so that the client knows the way to it.
fn known_window(client: &mut Endpoint, owner: &mut Endpoint, memory: &SharedBuffer) -> Target {
    let at = Target::new(
        carry(client, owner, 8).0,
        owner.register(memory, Access::ReadWrite),
    );
    let first = client.post_get(at, vec![0]);
    complete(client, first, owner).result.unwrap();
    at
}

#[test]
fn a_hundred_thousand_pieces_move_as_one_operation() {
    const COUNT: usize = 100_000;
    for provider in providers() {
        let (mut client, mut owner) = (open(&provider), open(&provider));
        let (own, library) = (
            Region::new(vec![0u8; 16 * COUNT]),
            owner.alloc(16 * COUNT).unwrap(),
        );
        for window in [&*own, &library] {
            let at = known_window(&mut client, &mut owner, window);
            let (sent, stride) = (
                pattern(1, 10 * COUNT),
                Piece {
                    local: 0,
                    remote: 3,
                    len: 10,
                }
                .strided(COUNT, 10, 16),
            );
            let put = client.post_put_pieces(at, sent.clone(), stride.clone(), Some(Label::tag(5)));
            complete(&mut client, put, &mut owner).result.unwrap();
            assert_eq!(owner.recv(Filter::ANY_TAG, &mut []).unwrap().tag, 5);
            assert_eq!(owner.try_probe(Filter::ANY_TAG).unwrap(), None);
            let wanted = sent
                .chunks(10)
                .flat_map(|piece| [&[0; 3], piece, &[0; 3]].concat());
            assert!(window.to_vec().into_iter().eq(wanted), "{provider}");

            let mut list = Vec::from_iter(stride);
            fastrand::Rng::with_seed(1).shuffle(&mut list);
            let get = client.post_get_pieces(at, vec![0; sent.len()], list, None);
            assert!(
                complete(&mut client, get, &mut owner).buffer.into_vec() == sent,
                "{provider}"
            );
        }
    }
}

#[test]
fn pieces_that_make_no_sense_are_refused() {
    let mut endpoint = open("shm");
    let (window, own) = (
        endpoint.alloc(64).unwrap(),
        endpoint.peer(&endpoint.address()).unwrap(),
    );
    let at = Target::new(own, endpoint.register(&window, Access::ReadWrite));
    let piece = |local, remote, len| Piece { local, remote, len };
    for outside in [piece(1, 0, 8), piece(usize::MAX, 0, 2)] {
        let result = endpoint.put_pieces(at, &[1; 8], [piece(0, 0, 8), outside], None);
        assert!(matches!(result, Err(Error::Invalid(_))), "{result:?}");
    }
    let result = endpoint.put_pieces(at, &[1; 8], piece(0, 0, 8).strided(3, 0, u64::MAX), None);
    assert!(matches!(result, Err(Error::Denied(_))), "{result:?}");
    endpoint
        .put_pieces(at, &[1; 8], [piece(99, 99, 0)], Some(Label::tag(1)))
        .unwrap();
    endpoint.recv(1, &mut []).unwrap();
    assert_eq!(window.to_vec(), [0; 64]);
}

#[test]
fn a_mapped_file_is_one_region_for_two_endpoints() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(2 << 20).unwrap();
    // SAFETY: nothing else has the file.
    let region = Region::new(unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap());
    for (half, provider) in ["shm", "tcp"].into_iter().enumerate() {
        let (mut client, mut owner) = (open(provider), open(provider));
        let at = known_window(
            &mut client,
            &mut owner,
            &region.slice(half << 20..(half + 1) << 20),
        );
        let put = client.post_put(at, pattern(half as u64, 1 << 20));
        complete(&mut client, put, &mut owner).result.unwrap();
    }
    drop(region.into_inner().unwrap());
    let mut stored = Vec::new();
    std::io::Read::read_to_end(&mut &file, &mut stored).unwrap();
    assert!(stored == [pattern(0, 1 << 20), pattern(1, 1 << 20)].concat());
}

#[test]
fn library_memory_is_reached_directly_through_any_endpoint_of_the_process() {
    let memory = open("tcp").alloc(64).unwrap();
    let (mut client, mut owner) = (open("shm"), manual("shm"));
    let at = known_window(&mut client, &mut owner, &memory);
    // The owner does not poll.
    client.put(at.at(8), b"direct").unwrap();
    assert_eq!(&memory.to_vec()[8..14], b"direct");
}

/// A peer may have checked the key just before the window closed, and write much later.
#[test]
fn a_buffer_that_a_peer_could_write_is_not_used_again() {
    let (mut client, mut owner) = (open("shm"), open("shm"));
    // The neighbour keeps their mapping alive.
    let [memory, _neighbour] = [(); 2].map(|()| owner.alloc(2000).unwrap());
    let (start, at) = (
        memory.as_ptr(),
        known_window(&mut client, &mut owner, &memory),
    );
    assert!(owner.revoke(at.key));
    drop(memory);
    let later = [(); 8].map(|()| owner.alloc(2000).unwrap());
    assert!(later.iter().all(|buffer| buffer.as_ptr() != start));
}

/// One that the link declines goes by frames, and later ones must not pass it.
#[test]
fn atomics_keep_their_order_among_long_gets() {
    let (mut client, mut owner) = (open("shm"), open("shm"));
    // So long that the first atomic is still behind its get when the owner reads the second.
    let window = owner.alloc(48 << 20).unwrap();
    let at = known_window(&mut client, &mut owner, &window);
    let mut tickets = Vec::new();
    for value in 1..=3u64 {
        tickets.push(client.post_get(at, vec![0; window.len()]));
        tickets.push(client.post_atomic(at, Atomic::Swap(value)));
        // An unknown key goes by frames, and so does everything while it is unanswered.
        let stray = client.post_get(Target::new(at.peer, value), vec![0]);
        client.detach(stray);
    }
    let fetched = tickets
        .into_iter()
        .map(|ticket| complete(&mut client, ticket, &mut owner).fetched);
    assert_eq!(Vec::from_iter(fetched), [0, 0, 0, 1, 0, 2]);
}

fn mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps")
        .unwrap()
        .matches("memfd:tautline")
        .count()
}

pub fn allocator(_: &mut Line) {
    let (mut endpoint, mut client) = (open("shm"), open("shm"));
    let before = mappings();
    let many = Vec::from_iter((0..1_000_000).map(|_| endpoint.alloc(64).unwrap()));
    assert_eq!(
        HashSet::<_>::from_iter(many.iter().map(SharedBuffer::as_ptr)).len(),
        many.len()
    );
    assert!(mappings() <= before + 64);
    drop(many);
    assert!(mappings() <= before + 1);

    for len in [1, 100, 4096, 100_000] {
        let first = endpoint.alloc(len).unwrap();
        let address = first.as_ptr();
        assert!(
            address
                .addr()
                .is_multiple_of(if len < 4096 { 64 } else { 4096 })
        );
        first.write(0, &vec![7; len]);
        drop(first);
        let second = endpoint.alloc(len).unwrap();
        assert_eq!((second.as_ptr(), second.to_vec()), (address, vec![0; len]));
    }

    // A peer may be stopped in the middle of a put, so what it could write to is not used again.
    let window = endpoint.alloc(64).unwrap();
    let (address, at) = (
        window.as_ptr(),
        known_window(&mut client, &mut endpoint, &window),
    );
    endpoint.revoke(at.key);
    drop(window);
    assert_ne!(endpoint.alloc(64).unwrap().as_ptr(), address);
}

#[test]
fn small_buffers_share_mappings_and_are_used_again() {
    Child::spawn(allocator, &[]).finish();
}

pub fn forking_allocator(_: &mut Line) {
    let mut endpoint = open("shm");
    let mut kept = vec![
        endpoint.alloc(64).unwrap(),
        endpoint.alloc(1 << 20).unwrap(),
    ];
    kept.iter().for_each(|buffer| buffer.write(0, b"parent"));
    // SAFETY: this process has one thread that is not asleep, and the child ends with `_exit`.
    unsafe {
        if libc::fork() == 0 {
            kept.clear();
            let mut own = open("shm");
            let made = Vec::from_iter((0..4).map(|_| own.alloc(64).unwrap()));
            made.iter().for_each(|buffer| buffer.write(0, b"child!"));
            libc::_exit(0);
        }
        let mut status = -1;
        libc::wait(&mut status);
        assert_eq!(status, 0);
    }
    kept.iter()
        .for_each(|buffer| assert_eq!(&buffer.to_vec()[..6], b"parent"));
    // The child could have kept them, and written to them later.
    let inherited = kept[0].as_ptr();
    drop(kept);
    let later = endpoint.alloc(64).unwrap();
    assert!(later.as_ptr() != inherited && later.to_vec() == [0; 64]);
}

#[test]
fn a_forked_child_neither_frees_nor_carves_its_parent_s_memory() {
    Child::spawn(forking_allocator, &[]).finish();
}

pub fn limited_allocator(_: &mut Line) {
    use rustix::process::{Resource, Rlimit, setrlimit};
    let (mut client, mut owner) = (open("shm"), open("shm"));
    let limit = Rlimit {
        current: Some(16 << 20),
        maximum: Some(16 << 20),
    };
    setrlimit(Resource::Fsize, limit).unwrap();
    for round in 0..40 {
        let memory = owner.alloc(1 << 20).unwrap();
        let at = known_window(&mut client, &mut owner, &memory);
        let put = client.post_put(at, vec![round]);
        complete(&mut client, put, &mut owner).result.unwrap();
        assert_eq!(memory.to_vec()[..2], [round, 0]);
        owner.revoke(at.key);
    }
}

#[test]
fn a_limit_on_file_size_does_not_use_up_alloc() {
    Child::spawn(limited_allocator, &[]).finish();
}

#[test]
fn a_put_whose_bytes_have_landed_cannot_be_cancelled() {
    let (mut client, mut owner) = (manual("shm"), manual("shm"));
    let memory = owner.alloc(64).unwrap();
    let at = known_window(&mut client, &mut owner, &memory);
    // Its notification must wait for credit.
    while client.try_send(at.peer, 1, &[]).is_ok() {}
    let piece = Piece {
        len: 1,
        ..Piece::default()
    };
    let put = client.post_put_pieces(at, vec![7], [piece], Some(Label::tag(2)));
    assert_eq!(memory.to_vec()[0], 7);
    assert!(client.test(put).is_none() && !client.cancel(put));
    while client.test(put).is_none() {
        owner.try_recv(1, &mut []).unwrap();
    }
}
