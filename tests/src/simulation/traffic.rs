//! Senders that never let up, for measuring throughput and fairness in simulated time.

use std::time::Duration;

use tautline::Event;

use super::network::World;
use super::{Conditions, Lossy, Node};

const SILENCE: Duration = Duration::from_secs(300);
/// How often every endpoint polls.
const STEP: Duration = Duration::from_micros(10);
/// Short enough to be sent eagerly, so that only the link's own control shares out the cable.
const MESSAGE: usize = 16 << 10;
/// How many sends and receives each stream keeps posted.
const DEPTH: usize = 8;

/// What a run achieved after its first quarter.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// Message bytes received, as a share of what the receivers' cables could carry.
    pub utilisation: f64,
    /// Jain's index over the senders: 1 if all got the same, and 1/n if one got everything.
    pub fairness: f64,
    /// The slowest sender's bytes, as a share of the mean.
    pub slowest: f64,
    /// The share of packets that a full queue dropped.
    pub overflow: f64,
}

/// Runs one stream for each pair of a sender's and a receiver's host.
pub fn run(conditions: Conditions, streams: &[(u32, u32)], time: Duration) -> Outcome {
    let world = World::new(1, conditions);
    let hosts = streams.iter().map(|(from, to)| from.max(to) + 1).max();
    let start = |host| world.start(host, SILENCE);
    let mut nodes: Vec<Node<Lossy>> = (0..hosts.unwrap_or(0)).map(start).collect();
    for (stream, &(from, to)) in (0u64..).zip(streams) {
        let address = nodes[to as usize].endpoint.address();
        for _ in 0..DEPTH {
            let sender = &mut nodes[from as usize].endpoint;
            let peer = sender.peer(&address).expect("the two share a link");
            let ticket = sender.post_send(peer, stream, vec![0; MESSAGE]);
            sender.enqueue(ticket, 0);
            let receiver = &mut nodes[to as usize].endpoint;
            let ticket = receiver.post_recv(stream, vec![0; MESSAGE]);
            receiver.enqueue(ticket, 1);
        }
    }
    let began = world.now();
    let mut received = vec![0.0; streams.len()];
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    while world.now() < began + time {
        world.pass(STEP);
        let is_counted = world.now() > began + time / 4;
        // Or the first hosts would always get to a queue's last places first.
        world.network().rng.shuffle(&mut order);
        for &host in &order {
            let endpoint = &mut nodes[host].endpoint;
            while let Some(event) = endpoint.try_next_event() {
                let Event::Done {
                    context,
                    completion,
                } = event
                else {
                    continue;
                };
                let message = completion.result.expect("no peer is lost");
                let ticket = if context == 0 {
                    endpoint.post_send(message.peer, message.tag, completion.buffer)
                } else {
                    received[message.tag as usize] += f64::from(is_counted) * MESSAGE as f64;
                    endpoint.post_recv(message.tag, completion.buffer)
                };
                endpoint.enqueue(ticket, context);
            }
        }
    }
    let mut receivers: Vec<u32> = streams.iter().map(|(_, to)| *to).collect();
    receivers.sort_unstable();
    receivers.dedup();
    let seconds = (time - time / 4).as_secs_f64() * receivers.len() as f64;
    let (total, count) = (received.iter().sum::<f64>(), received.len() as f64);
    let squares: f64 = received.iter().map(|bytes| bytes * bytes).sum();
    let tally = world.tally();
    Outcome {
        utilisation: 8.0 * total / (seconds * f64::from(conditions.gigabits) * 1e9),
        fairness: total * total / (count * squares),
        slowest: received.iter().copied().fold(f64::MAX, f64::min) * count / total,
        overflow: tally.overflowed as f64 / tally.sent as f64,
    }
}

/// The heap that an endpoint takes for each of `count` peers that it knows and has not used.
/// It needs the [counting allocator](super::heap::Counting).
pub fn bytes_per_idle_peer(count: u32) -> f64 {
    let world = World::new(1, Conditions::default());
    let mut node: Node<Lossy> = world.start(0, SILENCE);
    let before = super::heap::held();
    for host in 1..=count {
        let peer = node.endpoint.peer(&world.address_on(host));
        peer.expect("the two share a link");
    }
    world.pass(Duration::from_secs(1));
    node.endpoint.progress();
    (super::heap::held() - before) as f64 / f64::from(count)
}
