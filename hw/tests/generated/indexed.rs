//! Rings with shared indices.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use tautline_hw::ring::{BadIndex, IndexConsumer, IndexProducer, Indices, PushError};

use crate::nics::{Xdp, XdpDescriptor};
use crate::plain::Plain;

/// Both ends of a ring whose indices stand at `start`, and the producer's and consumer's index.
fn ends(
    ring: &Plain,
    start: u32,
) -> (
    IndexProducer<Xdp>,
    IndexConsumer<Xdp>,
    &'static [AtomicU32; 2],
) {
    let shared = &*Box::leak(Box::new([start; 2].map(AtomicU32::new)));
    let indices = Indices {
        producer: shared[0].as_ptr(),
        consumer: shared[1].as_ptr(),
    };
    // SAFETY: nothing here is ever freed, and each end exists once.
    let ends = unsafe {
        (
            IndexProducer::new(ring.memory, indices),
            IndexConsumer::new(ring.memory, indices),
        )
    };
    (ends.0.unwrap(), ends.1.unwrap(), shared)
}

fn descriptor(number: u8) -> XdpDescriptor {
    XdpDescriptor::new()
        .with_address(number.into())
        .with_length((!number).into())
}

#[test]
fn a_batch_is_seen_only_when_published_and_lies_at_the_masked_index() {
    let ring = Plain::new(4, 16, 0);
    let (mut producer, mut consumer, shared) = ends(&ring, u32::MAX);
    for number in 1..=4 {
        producer.push(descriptor(number)).unwrap();
    }
    assert_eq!(producer.push(descriptor(5)), Err(PushError::Full));
    assert_eq!((consumer.refresh(), consumer.pop()), (Ok(0), None));
    producer.publish();
    assert_eq!(
        [0, 16, 32, 48].map(|offset| ring.read(offset, 1)[0]),
        [2, 3, 4, 1]
    );

    assert_eq!(consumer.refresh(), Ok(4));
    assert_eq!(
        [consumer.pop(), consumer.pop()],
        [1, 2].map(|number| Some(descriptor(number)))
    );
    assert_eq!(producer.refresh(), Ok(0));
    consumer.release();
    assert_eq!(producer.refresh(), Ok(2));
    assert_eq!(shared.each_ref().map(|index| index.load(SeqCst)), [3, 1]);
}

#[test]
fn an_impossible_index_is_an_error() {
    let ring = Plain::new(4, 16, 0);
    let (mut producer, mut consumer, shared) = ends(&ring, 100);
    for index in [99, 105] {
        shared.iter().for_each(|shared| shared.store(index, SeqCst));
        assert_eq!(
            (producer.refresh(), consumer.refresh()),
            (Err(BadIndex), Err(BadIndex))
        );
        assert_eq!((producer.free(), consumer.pop()), (4, None));
    }
}

#[test]
fn entries_cross_threads_in_order() {
    let ring = Plain::new(64, 16, 0);
    let (mut producer, mut consumer, _) = ends(&ring, u32::MAX - 100);
    let writer = std::thread::spawn(move || {
        for number in 0..=255 {
            while producer.push(descriptor(number)).is_err() {
                producer.refresh().unwrap();
                std::thread::yield_now();
            }
            producer.publish();
        }
    });
    for number in 0..=255 {
        while consumer.refresh().unwrap() == 0 {
            std::thread::yield_now();
        }
        assert_eq!(consumer.pop(), Some(descriptor(number)));
        consumer.release();
    }
    writer.join().unwrap();
}
