//! The protocol of a ring whose ends each publish a free-running 32-bit count.
//!
//! It touches no slots and is generic over the atomic, so that loom checks the code that ships.

use std::sync::atomic::{AtomicU32, Ordering};

use super::BadIndex;

/// An index in shared memory.
pub(super) trait Counter {
    fn load(&self, order: Ordering) -> u32;
    fn store(&self, value: u32, order: Ordering);
}

impl Counter for &AtomicU32 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u32 {
        AtomicU32::load(self, order)
    }

    #[inline(always)]
    fn store(&self, value: u32, order: Ordering) {
        AtomicU32::store(self, value, order);
    }
}

/// One end. Both follow one rule: an end may use slots up to the other's index plus its `lead`,
/// which is the ring's size for the producer and zero for the consumer.
#[derive(Debug)]
pub(super) struct End<C> {
    ours: C,
    theirs: C,
    lead: u32,
    slots: u32,
    /// Our index, perhaps ahead of the one published.
    index: u32,
    /// The slots known to be ours, so that the other end's cache line is seldom read.
    available: u32,
}

impl<C: Counter> End<C> {
    pub fn producer(producer: C, consumer: C, slots: u32) -> Self {
        Self::new(producer, consumer, slots, slots)
    }

    pub fn consumer(producer: C, consumer: C, slots: u32) -> Self {
        Self::new(consumer, producer, 0, slots)
    }

    fn new(ours: C, theirs: C, lead: u32, slots: u32) -> Self {
        let index = ours.load(Ordering::Relaxed);
        Self {
            ours,
            theirs,
            lead,
            slots,
            index,
            available: 0,
        }
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    #[inline(always)]
    pub fn available(&self) -> u32 {
        self.available
    }

    /// Learns how many slots are ours.
    #[inline(always)]
    pub fn refresh(&mut self) -> Result<u32, BadIndex> {
        // Pairs with the other end's `publish`.
        let theirs = self.theirs.load(Ordering::Acquire);
        let available = theirs.wrapping_add(self.lead).wrapping_sub(self.index);
        if !(self.available..=self.slots).contains(&available) {
            return Err(BadIndex);
        }
        self.available = available;
        Ok(available)
    }

    /// Claims the next slot, if it is known to be ours.
    #[inline(always)]
    pub fn claim(&mut self) -> bool {
        let ours = self.available > 0;
        if ours {
            self.available -= 1;
            self.index = self.index.wrapping_add(1);
        }
        ours
    }

    /// Hands every claimed slot to the other end.
    #[inline(always)]
    pub fn publish(&self) {
        // Pairs with the other end's `refresh`.
        self.ours.store(self.index, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use loom::cell::UnsafeCell;
    use loom::sync::atomic::AtomicU32;
    use loom::thread;

    use super::{Counter, End, Ordering};

    const SLOTS: u32 = 2;
    /// Both indices wrap during the run.
    const START: u32 = u32::MAX - 1;

    impl Counter for Rc<AtomicU32> {
        fn load(&self, order: Ordering) -> u32 {
            AtomicU32::load(self, order)
        }

        fn store(&self, value: u32, order: Ordering) {
            AtomicU32::store(self, value, order);
        }
    }

    type Shared = Rc<AtomicU32>;
    type Ring = [UnsafeCell<u32>; SLOTS as usize];

    /// Tries to use one slot more than a lap, without waiting. Each slot carries its index.
    fn run(end: &mut End<Shared>, ring: &Ring, access: fn(&UnsafeCell<u32>, u32)) {
        for _ in 0..=SLOTS {
            let index = end.index();
            if end.claim() || (end.refresh().unwrap() > 0 && end.claim()) {
                access(&ring[(index % SLOTS) as usize], index);
                end.publish();
            }
        }
    }

    fn write(slot: &UnsafeCell<u32>, index: u32) {
        // SAFETY: loom fails the test if an access races.
        slot.with_mut(|slot| unsafe { *slot = index });
    }

    fn read(slot: &UnsafeCell<u32>, index: u32) {
        // SAFETY: as above.
        let found = slot.with(|slot| unsafe { *slot });
        assert_eq!(found, index);
    }

    #[test]
    fn loom_finds_no_race_loss_or_reordering() {
        loom::model(|| {
            let [head, tail] = [START; 2].map(|index| Rc::new(AtomicU32::new(index)));
            let ring = Rc::new([7; SLOTS as usize].map(UnsafeCell::new));
            let mut producer = End::producer(head.clone(), tail.clone(), SLOTS);
            let mut consumer = End::consumer(head, tail, SLOTS);
            let shared = ring.clone();
            let writer = thread::spawn(move || {
                run(&mut producer, &shared, write);
                producer.index()
            });
            run(&mut consumer, &ring, read);
            let produced = writer.join().unwrap();
            run(&mut consumer, &ring, read);
            assert_eq!(consumer.index(), produced);
            assert!(produced.wrapping_sub(START) >= SLOTS);
        });
    }
}
