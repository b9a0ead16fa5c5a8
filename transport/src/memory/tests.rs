use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use tautline_hw::shared::{DestBuf, SourceBuf};

use super::cache::Cache;
use super::{Domain, Sources};
use crate::RemoteKey;
use crate::os::coarse_now;

const LEN: usize = 1 << 20;

/// A mapping that is never given back, between two that keep other tests' from joining it.
fn map(flags: MapFlags) -> DestBuf<'static> {
    // SAFETY: the pages are new.
    unsafe {
        let room = mm::mmap_anonymous(null_mut(), 3 * LEN, ProtFlags::empty(), MapFlags::PRIVATE);
        let memory = DestBuf::from_raw(room.unwrap().byte_add(LEN).cast(), LEN);
        map_over(memory, flags);
        memory
    }
}

fn map_over(memory: DestBuf<'_>, flags: MapFlags) {
    let (at, rights) = (memory.as_ptr().cast(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the pages are the test's, and have no slice.
    unsafe { mm::mmap_anonymous(at, memory.len(), rights, flags | MapFlags::FIXED) }.unwrap();
}

/// A cache whose values count how many it has made.
struct Counting(Cache<u32>, Cell<u32>);

impl Counting {
    fn new() -> Self {
        Self(Cache::new(), Cell::new(0))
    }

    fn get(&mut self, memory: DestBuf<'_>) -> Option<u32> {
        let make = || Some(self.1.replace(self.1.get() + 1));
        self.0.get(memory.as_source(), make).map(|value| *value)
    }
}

/// Other tests' events may outrun the history, which only costs a new value.
static ALONE: std::sync::Mutex<()> = std::sync::Mutex::new(());

#[test]
fn a_value_lasts_until_its_pages_go() {
    let _alone = ALONE.lock();
    let (mut cache, memory) = (Counting::new(), map(MapFlags::PRIVATE));
    let (at, last) = (memory.as_ptr().cast(), memory.skip(LEN - (64 << 10)));
    let move_away = |flags| {
        let to = map(MapFlags::PRIVATE).as_ptr().cast();
        // SAFETY: both mappings are the test's.
        unsafe { mm::mremap_fixed(at, LEN, LEN, MremapFlags::MAYMOVE | flags, to) }.unwrap();
    };
    let changes: [&dyn Fn(); 4] = [
        &|| map_over(memory, MapFlags::PRIVATE),
        &|| {
            // SAFETY: the pages are the test's.
            unsafe { mm::madvise(last.as_ptr().cast(), last.len(), Advice::LinuxDontNeed) }.unwrap()
        },
        // This fails if watching has split the mapping.
        &|| move_away(MremapFlags::DONTUNMAP),
        &|| map_over(last, MapFlags::PRIVATE),
    ];
    for (number, change) in (0..).zip(changes) {
        assert_eq!(cache.get(memory.skip(200_000)), Some(number));
        assert_eq!(cache.get(memory.skip(300_000).take(9)), Some(number));
        change();
    }
    assert_eq!(cache.get(memory.skip(200_000)), Some(4));
    assert_eq!(cache.get(memory.skip(199_999)), Some(5));
}

#[test]
fn past_the_cap_on_bytes_the_longest_unused_value_goes() {
    let _alone = ALONE.lock();
    let (mut cache, [first, second, third]) =
        (Counting::new(), [(); 3].map(|()| map(MapFlags::PRIVATE)));
    cache.0.max_bytes = 2 * LEN;
    let values = [first, second, first, third, first, second].map(|memory| cache.get(memory));
    assert_eq!(values, [0, 1, 0, 2, 0, 3].map(Some));
    cache.0.max_bytes = 0;
    let values = [third, first, third, first, second].map(|memory| cache.get(memory));
    assert_eq!(values, [4, 5, 4, 5, 6].map(Some));
}

#[test]
fn a_reader_that_fell_behind_trusts_nothing() {
    let _alone = ALONE.lock();
    let [first, second] = [(); 2].map(|()| map(MapFlags::PRIVATE));
    let (mut idle, mut busy) = (Counting::new(), Counting::new());
    assert_eq!(idle.get(first), Some(0));
    map_over(first, MapFlags::PRIVATE);
    for number in 0..1100 {
        assert_eq!(busy.get(second), Some(number));
        map_over(second, MapFlags::PRIVATE);
    }
    assert_eq!(idle.get(first), Some(1));
}

/// The other thread's call has yet to return when this one sees the new pages.
#[test]
fn pages_that_another_thread_replaces_are_noticed_at_once() {
    let _alone = ALONE.lock();
    let (mut cache, memory) = (Counting::new(), map(MapFlags::PRIVATE));
    let address = memory.as_ptr().expose_provenance();
    for _ in 0..200 {
        memory.copy_from([1][..].into());
        let before = cache.get(memory);
        let replacer = std::thread::spawn(move || {
            // SAFETY: the mapping stays.
            let same =
                unsafe { DestBuf::from_raw(std::ptr::with_exposed_provenance_mut(address), LEN) };
            map_over(same, MapFlags::PRIVATE);
        });
        while memory.as_source().read::<u8>().unwrap().0 == 1 {
            std::thread::yield_now();
        }
        assert!(before.is_none() || cache.get(memory) != before);
        replacer.join().unwrap();
    }
}

#[test]
fn memory_that_could_change_unseen_is_not_kept() {
    let _alone = ALONE.lock();
    let mut cache = Counting::new();
    assert_eq!(cache.get(map(MapFlags::SHARED)), None);
    let constant = SourceBuf::from(&b"in the program's file"[..]);
    assert!(cache.0.get(constant, || Some(0)).is_none());
    // A region needs no watching.
    let shared = map(MapFlags::SHARED);
    for number in 0..2 {
        // SAFETY: the mapping stays.
        let _entry = unsafe { Domain::get().add(shared) };
        assert_eq!([cache.get(shared), cache.get(shared)], [Some(number); 2]);
    }
}

#[test]
fn unused_values_end() {
    let _alone = ALONE.lock();
    let (mut cache, memory) = (Counting::new(), map(MapFlags::PRIVATE));
    let (used, unused) = (memory.take(8), memory.skip(8));
    assert_eq!([cache.get(used), cache.get(unused)], [Some(0), Some(1)]);
    for minutes in 1..3 {
        cache
            .0
            .tidy(coarse_now() + Duration::from_secs(60 * minutes));
        assert_eq!(cache.get(used), Some(0));
    }
    assert_eq!(cache.get(unused), Some(2));
}

#[test]
fn a_source_stays_open_unless_a_message_is_withdrawn() {
    let _alone = ALONE.lock();
    let (mut sources, token) = (Sources::default(), Arc::new(()));
    let memory = map(MapFlags::PRIVATE).as_source();
    let address = 5000;
    let remote = RemoteKey {
        address,
        ..RemoteKey::default()
    };
    let register = || Some((token.clone(), remote));
    let [whole, rest, other] = [0, 7, 0].map(|at| sources.open(memory.skip(at), register).unwrap());
    assert_eq!([whole.remote.address, rest.remote.address], [5000, 5007]);
    sources.close(&whole, true);
    assert_eq!(Arc::strong_count(&token), 2);
    sources.close(&rest, false);
    assert_eq!(Arc::strong_count(&token), 1);
    sources.close(&other, true);
}
