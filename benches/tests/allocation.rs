//! Steady traffic allocates nothing.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tautline::select::Request;
use tautline::topic::Topic;
use tautline::{
    Access, Atomic, Buffer, Config, Endpoint, Error, Filter, Peer, Progress, Target, Ticket,
};
use tautline_tests::endpoints::config;
use tautline_tests::simulation::heap::{Counting, allocations};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Both ends in one thread, so that every run takes the same paths.
struct Pair {
    sender: Endpoint,
    receiver: Endpoint,
    peer: Peer,
    window: Target,
    /// One to send from and one to receive into, of each size.
    buffers: Vec<(Buffer, Buffer)>,
}

impl Pair {
    fn open(provider: &str) -> Self {
        let request = Request::new().providers(provider).loopback_only(true);
        let config = Config::new()
            .request(request)
            .progress(Progress::Manual)
            .timeout(Duration::from_secs(60));
        let (mut sender, mut receiver) = (config.open().unwrap(), config.open().unwrap());
        let peer = sender.peer(&receiver.address()).unwrap();
        let exposed = receiver.alloc(20_000).unwrap();
        let window = Target::new(peer, receiver.register(&exposed, Access::ReadWrite));
        let sizes = [0, 8, 256, 4096, 20_000, 300_000];
        let mut buffers = Vec::from(sizes.map(|len| (vec![1; len].into(), vec![0; len].into())));
        buffers.push((
            sender.alloc(300_000).unwrap().into(),
            receiver.alloc(300_000).unwrap().into(),
        ));
        Self {
            sender,
            receiver,
            peer,
            window,
            buffers,
        }
    }

    fn finish(ours: &mut Endpoint, theirs: &mut Endpoint, ticket: Ticket) -> Buffer {
        loop {
            if let Some(done) = ours.test(ticket) {
                done.result.unwrap();
                return done.buffer;
            }
            theirs.progress();
        }
    }

    fn round(&mut self, number: usize) {
        let Self {
            sender,
            receiver,
            peer,
            window,
            buffers,
        } = self;
        for expected in [true, false] {
            for (out, into) in buffers.iter_mut() {
                let posted = expected.then(|| receiver.post_recv(1, std::mem::take(into)));
                let send = sender.post_send(*peer, 1, std::mem::take(out));
                while !expected && receiver.try_probe(1).unwrap().is_none() {
                    sender.progress();
                }
                let receive = posted.unwrap_or_else(|| receiver.post_recv(1, std::mem::take(into)));
                *into = Self::finish(receiver, sender, receive);
                *out = Self::finish(sender, receiver, send);
            }
        }
        // Tags out of order make the matcher hash.
        sender.batch(|sender| {
            for tag in 0..40 {
                while let Err(error) = sender.try_send(*peer, tag, &[7; 8]) {
                    assert!(matches!(error, Error::Busy), "{error}");
                    receiver.progress();
                }
            }
        });
        // A probe moves them all to the store, as a tick may do with some at any time.
        while number.is_multiple_of(2) && receiver.try_probe(39).unwrap().is_none() {
            sender.progress();
        }
        for tag in (0..40).rev() {
            receiver.recv(Filter::tag(tag), &mut [0; 8]).unwrap();
        }
        for (out, into) in &mut buffers[2..5] {
            let put = sender.post_put(*window, std::mem::take(out));
            *out = Self::finish(sender, receiver, put);
            let get = sender.post_get(*window, std::mem::take(into));
            *into = Self::finish(sender, receiver, get);
        }
        let add = sender.post_atomic(*window, Atomic::Add(1u64));
        Self::finish(sender, receiver, add);
    }
}

/// Memory that one test allocates or frees would have the others' links look at the regions again.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A queue grows when it is first as long as the timing makes it, so one clean run is the proof.
fn stops_allocating(mut run: impl FnMut()) -> bool {
    assert!(allocations() > 0, "the allocator is not counting");
    (0..20).any(|_| {
        let before = allocations();
        run();
        allocations() == before
    })
}

fn traffic_stops_allocating(provider: &str) -> bool {
    let _alone = alone();
    let mut pair = Pair::open(provider);
    stops_allocating(|| (0..300).for_each(|number| pair.round(number)))
}

#[test]
fn shm_allocates_nothing() {
    assert!(traffic_stops_allocating("shm"));
}

#[test]
fn tcp_allocates_nothing() {
    assert!(traffic_stops_allocating("tcp"));
}

#[test]
fn a_feed_allocates_nothing() {
    let _alone = alone();
    for provider in ["shm", "tcp"] {
        let name = format!("allocation {provider} {}", std::process::id());
        let topic = Topic::new(&name)
            .depth(16)
            .config(config(provider).progress(Progress::Manual));
        let mut publisher = topic.publisher().unwrap();
        let at = publisher.listen("127.0.0.1:0", None).unwrap();
        let [mut prompt, _stalled] = [(); 2].map(|()| topic.dial(at, None).unwrap());
        let run = || {
            for number in 0..1000 {
                publisher.loan([8, 200, 4096][number % 3]).unwrap().commit();
                assert_eq!(prompt.recv().unwrap().missed(), 0);
            }
        };
        assert!(stops_allocating(run), "{provider}");
    }
}
