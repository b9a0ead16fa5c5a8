//! Two topics on one port: one that waits for its subscribers, and one that leaves them behind.

use std::net::Ipv4Addr;

use fastrand::Rng;
use tautline::Result;
use tautline::topic::{Slow, Topic};
use tautline_tests::endpoints::pattern;

use super::visit::{LONGEST, Service, Visit, any_len, config, rest};

const DEPTH: usize = 8;

fn topic(node: usize, slow: Slow) -> Topic {
    let topic = Topic::new(&format!("{node} {slow:?}")).config(config());
    topic.slow(slow).depth(DEPTH).history(1).max_len(LONGEST)
}

fn message(sequence: u64) -> Vec<u8> {
    pattern(sequence, any_len(&mut Rng::with_seed(sequence)))
}

pub fn publishers(node: usize, rng: &mut Rng) -> [impl FnOnce() + use<>; 2] {
    [Slow::Wait, Slow::DropOldest].map(|slow| {
        let (mut publisher, mut rng) = (topic(node, slow).publisher().unwrap(), rng.fork());
        let at = Service::Feeds.at(Ipv4Addr::UNSPECIFIED, node);
        publisher.listen(at, None).unwrap();
        move || {
            for sequence in 0.. {
                let bytes = message(sequence);
                let mut loan = publisher.loan(bytes.len()).unwrap();
                loan.copy_from_slice(&bytes);
                loan.commit();
                if rng.usize(..DEPTH / 2) == 0 {
                    std::thread::sleep(rest(&mut rng));
                }
            }
        }
    })
}

fn visit(visit: &mut Visit, slow: Slow) -> Result<()> {
    let at = Service::Feeds.at(visit.ip, visit.node);
    let (mut subscriber, mut next) = (topic(visit.node, slow).dial(at, None)?, None);
    visit.repeat(|_| {
        for turn in 0..4 * DEPTH {
            let sample = match turn {
                0 => subscriber.recv()?,
                _ => match subscriber.try_recv()? {
                    Some(sample) => sample,
                    None => break,
                },
            };
            let (sequence, missed) = (sample.sequence(), sample.missed());
            assert!(slow != Slow::Wait || missed == 0, "{missed} were lost");
            assert_eq!(next.map_or(sequence, |next| next + missed), sequence);
            assert!(
                sample.to_vec() == message(sequence),
                "{sequence} was changed"
            );
            next = Some(sequence + 1);
        }
        Ok(())
    })
}

pub fn visit_lossless(client: &mut Visit) -> Result<()> {
    visit(client, Slow::Wait)
}

pub fn visit_lossy(client: &mut Visit) -> Result<()> {
    visit(client, Slow::DropOldest)
}
