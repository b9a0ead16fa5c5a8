use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::UnsafeCell;
use loom::sync::Arc;

use super::Gate;

/// The protocol as it ships, on loom's primitives. A full fence stands for each half of the pair.
#[path = "."]
mod model {
    pub mod primitives {
        pub use loom::sync::atomic::{AtomicBool, AtomicU8};
        pub use loom::sync::{Mutex, MutexGuard};
        pub use loom::thread::yield_now;

        thread_local!(pub static HAS_FENCE: std::cell::Cell<bool> = const { std::cell::Cell::new(true) });

        pub fn has_heavy_fence() -> bool {
            HAS_FENCE.get()
        }

        pub fn heavy_fence() -> bool {
            light_fence();
            true
        }

        pub fn light_fence() {
            loom::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        }
    }

    #[allow(
        clippy::duplicate_mod,
        dead_code,
        reason = "loom must check the very same code"
    )]
    pub mod protocol;
}

#[derive(Default)]
struct Counts {
    uses: UnsafeCell<u32>,
    /// Whether the owner has left since a borrower last had the value.
    has_left: UnsafeCell<bool>,
}

impl Counts {
    fn touch(&self) -> u32 {
        // SAFETY: loom fails the test if an access races.
        self.uses.with_mut(|uses| unsafe {
            *uses += 1;
            *uses
        })
    }

    fn uses(&self) -> u32 {
        // SAFETY: as above.
        self.uses.with(|uses| unsafe { *uses })
    }

    fn note_leaving(&self, has_left: bool) -> bool {
        // SAFETY: as above.
        self.has_left
            .with_mut(|cell| unsafe { cell.replace(has_left) })
    }
}

type Model = model::protocol::Gate<Counts>;

/// Runs an owner that enters twice beside `other`, which says how often it got in.
fn beside_an_owner(other: fn(&Model) -> u32, after: fn(&Counts, u32)) {
    // The second of these stays on call after every other use.
    let on_leave: [fn(&mut Counts) -> bool; 2] = [
        |counts| counts.note_leaving(true) | true,
        |counts| (counts.note_leaving(true), counts.uses().is_multiple_of(2)).1,
    ];
    for (has_fence, on_leave) in [true, false]
        .into_iter()
        .flat_map(|it| on_leave.map(|hook| (it, hook)))
    {
        model::primitives::HAS_FENCE.set(has_fence);
        let mut search = loom::model::Builder::new();
        search.preemption_bound = Some(3);
        search.check(move || {
            let gate = Arc::new(Model::new(Counts::default(), on_leave));
            // SAFETY: this thread is the only owner, and drops each guard at once.
            let enter = || unsafe { gate.enter() }.unwrap();
            drop(enter());
            enter().note_leaving(false);
            let shared = Arc::clone(&gate);
            let other = loom::thread::spawn(move || other(&shared));
            (0..2).for_each(|_| _ = enter().touch());
            let entries = other.join().unwrap();
            let counts = gate.lock().unwrap();
            assert_eq!(counts.touch(), 3 + entries);
            after(&counts, entries);
        });
    }
}

#[test]
fn loom_finds_no_race_with_a_borrower_and_one_that_is_kept_out_is_told() {
    beside_an_owner(
        |gate| gate.ask().map(|counts| counts.touch()).is_some().into(),
        |counts, entries| assert!(entries == 1 || counts.note_leaving(false)),
    );
}

#[test]
fn loom_finds_no_race_with_a_borrower_that_returns() {
    let twice = |gate: &Model| {
        (0..2)
            .filter_map(|_| Some(gate.try_lock()?.touch()))
            .count() as u32
    };
    beside_an_owner(twice, |_, _| ());
}

#[test]
fn the_kernel_s_fence_loses_no_update() {
    let (gate, is_done) = (Gate::new(0, |_| true), AtomicBool::new(false));
    let add = |value: &mut usize| {
        let before = *value;
        (0..50).for_each(|_| std::hint::spin_loop());
        *black_box(value) = before + 1;
    };
    let mut entries = 0;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..300 {
                add(&mut gate.lock().unwrap());
                std::thread::yield_now();
            }
            is_done.store(true, Release);
        });
        while !is_done.load(Acquire) {
            // SAFETY: only this thread enters.
            add(&mut unsafe { gate.enter() }.unwrap());
            entries += 1;
        }
    });
    assert_eq!(*gate.lock().unwrap(), 300 + entries);
}

#[test]
fn a_closed_gate_stays_shut() {
    let gate = Gate::new((), |()| true);
    // SAFETY: there is one thread, and each guard ends before the next begins.
    let enter = || unsafe { gate.enter() };
    let inside = enter();
    gate.close();
    drop(inside);
    assert!(enter().is_none() && gate.lock().is_none() && gate.try_lock().is_none());
}
