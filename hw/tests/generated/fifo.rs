//! The FIFO protocols, under every interleaving and every reordering that the memory model allows.

use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;
use tautline_hw::ring::spsc::{self, Word};

mod shm {
    tautline_hw::provider!(builtin = "shm");
}
use shm::{Fifo, Slot};

const SLOTS: u32 = 2;

#[derive(Default)]
struct Modelled(AtomicU64);

impl Word for Modelled {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }
    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, order);
    }
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.0.swap(value, order)
    }
    fn fence(order: Ordering) {
        fence(order);
    }
}

#[derive(Default)]
struct Ring {
    heads: [[Modelled; 2]; SLOTS as usize],
    /// Plain memory, so that the checker objects to any access that the protocol leaves unordered.
    payloads: [UnsafeCell<u64>; SLOTS as usize],
    progress: Modelled,
    asleep: Modelled,
}

impl Ring {
    fn write(&self, index: u64) {
        let slot = index as usize % SLOTS as usize;
        // SAFETY: the checker verifies that nothing races with this.
        self.payloads[slot].with_mut(|payload| unsafe { *payload = 100 + index });
        spsc::publish::<Fifo, _, _>(
            &self.heads[slot],
            Slot::new().with_word(7 + index),
            index,
            SLOTS,
        );
    }

    fn read(&self, index: u64) -> bool {
        let slot = index as usize % SLOTS as usize;
        let Some(entry) = spsc::peek::<Fifo, _, _>(&self.heads[slot], index, SLOTS) else {
            return false;
        };
        assert_eq!(entry.word(), 7 + index);
        // SAFETY: as above.
        let payload = self.payloads[slot].with(|payload| unsafe { *payload });
        assert_eq!(payload, 100 + index);
        spsc::report_consumed(&self.progress, index + 1);
        true
    }
}

#[test]
fn entries_arrive_whole_and_in_order_across_a_wrap() {
    loom::model(|| {
        let ring = Arc::new(Ring::default());
        let writer = Arc::clone(&ring);
        let writer = thread::spawn(move || {
            for index in 0..3 {
                while index - spsc::consumed(&writer.progress) == u64::from(SLOTS) {
                    thread::yield_now();
                }
                writer.write(index);
            }
        });
        for index in 0..3 {
            while !ring.read(index) {
                thread::yield_now();
            }
        }
        writer.join().unwrap();
    });
}

/// A ring of one slot that two sides write in turn, as `shm` uses it beside a FIFO.
#[test]
fn a_reply_slot_is_seen_before_the_fifo_s_next_entry_and_comes_back_whole() {
    loom::model(|| {
        let (fifo, reply_slot) = (Arc::new(Ring::default()), Arc::new(Ring::default()));
        let pass = |reply_slot: &Ring, lap| {
            // SAFETY: the checker verifies that nothing races with this.
            reply_slot.payloads[0].with_mut(|payload| unsafe { *payload += 1 });
            spsc::publish::<Fifo, _, _>(&reply_slot.heads[0], Slot::new(), lap, 1);
        };
        let is_back = |reply_slot: &Ring, lap| {
            spsc::peek::<Fifo, _, _>(&reply_slot.heads[0], lap, 1).is_some()
        };
        let host = thread::spawn({
            let (fifo, reply_slot) = (Arc::clone(&fifo), Arc::clone(&reply_slot));
            move || {
                pass(&reply_slot, 0);
                fifo.write(0);
                while !is_back(&reply_slot, 1) {
                    thread::yield_now();
                }
                // SAFETY: as above.
                reply_slot.payloads[0].with(|payload| unsafe { *payload })
            }
        });
        while !fifo.read(0) {
            thread::yield_now();
        }
        assert!(is_back(&reply_slot, 0), "the FIFO overtook the reply slot");
        pass(&reply_slot, 1);
        assert_eq!(host.join().unwrap(), 2);
    });
}

#[test]
fn a_reader_that_goes_to_sleep_sees_the_entry_or_is_woken() {
    loom::model(|| {
        let ring = Arc::new(Ring::default());
        let writer = Arc::clone(&ring);
        let writer = thread::spawn(move || {
            writer.write(0);
            spsc::must_wake(&writer.asleep)
        });
        spsc::announce_sleep(&ring.asleep);
        let seen = ring.read(0);
        assert!(writer.join().unwrap() || seen, "a wake-up was lost");
    });
}

#[test]
fn one_of_two_writers_wakes_a_reader_that_missed_either() {
    loom::model(|| {
        let rings = Arc::new([Ring::default(), Ring::default()]);
        let writers = [0, 1].map(|fifo| {
            let rings = Arc::clone(&rings);
            thread::spawn(move || {
                rings[fifo].write(0);
                spsc::must_wake(&rings[0].asleep)
            })
        });
        spsc::announce_sleep(&rings[0].asleep);
        let seen_both = rings[0].read(0) & rings[1].read(0);
        let wake_ups = writers
            .into_iter()
            .filter_map(|writer| writer.join().unwrap().then_some(()))
            .count();
        assert!(
            wake_ups == 1 || (wake_ups == 0 && seen_both),
            "{wake_ups} wake-ups"
        );
    });
}
