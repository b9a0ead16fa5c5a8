//! Topics whose publishers and subscribers stop, die and scribble.

use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, WaitOptions, getrlimit, setrlimit, waitpid};
use tautline::topic::{Publisher, Sample, Slow, Subscriber, Topic};
use tautline::{End, Error, Result, Wait};
use tautline_tests::endpoints::{config, eventually, pattern, providers};
use tautline_tests::process::{Child, Holdings, Line};

/// A topic, and the way to it. Dialling over `shm` ends in the topic's memory.
#[derive(Clone)]
struct Place {
    name: String,
    provider: String,
    at: SocketAddr,
}

impl Place {
    fn open(provider: &str, settle: impl FnOnce(Topic) -> Topic) -> (Self, Publisher) {
        let name = format!("test {}", fastrand::u64(..));
        let topic = settle(Topic::new(&name).config(config(provider)));
        let mut publisher = topic.publisher().unwrap();
        let (at, provider) = (
            publisher.listen("127.0.0.1:0", None).unwrap(),
            provider.into(),
        );
        (Self { name, provider, at }, publisher)
    }

    fn topic(&self) -> Topic {
        Topic::new(&self.name).config(config(&self.provider))
    }

    fn subscribe(&self) -> Subscriber {
        self.topic().dial(self.at, None).unwrap()
    }

    fn tell(&self, line: &mut Line) {
        line.say(&self.name).say(&self.provider).say(self.at);
    }

    fn hear(line: &mut Line) -> Self {
        Self {
            name: line.hear(),
            provider: line.hear(),
            at: line.hear(),
        }
    }

    /// Returns once the role has subscribed.
    fn spawn<R: Fn(&mut Line)>(&self, role: R) -> Child {
        let mut child = Child::spawn(role, &[]);
        self.tell(&mut child.line);
        child.line.pause();
        child
    }
}

fn message(sequence: u64) -> Vec<u8> {
    pattern(sequence, [0, 8, 100, 4096][sequence as usize % 4])
}

fn publish(publisher: &mut Publisher, sequences: std::ops::Range<u64>) {
    sequences.for_each(|sequence| publisher.publish(&message(sequence)[..]).unwrap());
}

/// Its sequence number, and how many it has missed.
fn check(sample: Result<Sample<'_>>) -> (u64, u64) {
    let sample = sample.unwrap();
    assert!(sample.to_vec() == message(sample.sequence()));
    (sample.sequence(), sample.missed())
}

#[track_caller]
fn end<T: std::fmt::Debug>(result: Result<T>) -> End {
    match result {
        Err(Error::Ended(end)) => end,
        other => panic!("the subscription should have ended, but: {other:?}"),
    }
}

/// Holds its first message until it is told to go on, and then reads up to a number.
pub fn holder(line: &mut Line) {
    let mut subscriber = Place::hear(line).subscribe();
    line.say("joined");
    let first = subscriber.recv().unwrap();
    let last: u64 = line.say("holding").hear();
    let (start, mut missed) = check(Ok(first));
    let (mut got, mut latest) = (1, start);
    while latest < last {
        let (sequence, gap) = check(subscriber.recv());
        (got, missed, latest) = (got + 1, missed + gap, sequence);
    }
    line.say(got).say(missed);
}

#[test]
fn a_stopped_subscriber_delays_nobody_keeps_its_message_and_counts_its_losses() {
    for provider in providers() {
        let (place, mut publisher) = Place::open(&provider, |it| it.depth(8));
        publish(&mut publisher, 0..3);
        let (mut stopped, mut lively) = (place.spawn(holder), place.subscribe());
        publish(&mut publisher, 3..4);
        stopped.line.pause();
        stopped.stop();
        assert_eq!(check(lively.recv()), (3, 0));
        for sequence in 4..1000 {
            publish(&mut publisher, sequence..sequence + 1);
            assert_eq!(check(lively.recv()), (sequence, 0));
        }
        stopped.signal(Signal::CONT);
        let (got, missed): (u64, u64) = (stopped.line.say(999).hear(), stopped.line.hear());
        assert_eq!(got + missed, 997);
        // Over a network, another depth of them was on its way.
        assert_eq!(got, if provider.contains("shm") { 9 } else { 16 });
    }
}

#[test]
fn a_subscriber_that_is_lapped_while_it_reads_sees_whole_messages_and_exact_gaps() {
    for provider in providers() {
        let (place, mut publisher) = Place::open(&provider, |it| it.depth(2).max_len(1 << 20));
        let mut reader = place.spawn(holder);
        reader.line.say(19_999);
        publish(&mut publisher, 0..20_000);
        reader.line.pause();
        assert_eq!(
            reader.line.hear::<u64>() + reader.line.hear::<u64>(),
            20_000
        );
    }
}

#[test]
fn a_waiting_publisher_loses_nothing_and_is_freed_by_a_death() {
    for provider in providers() {
        let (place, mut publisher) = Place::open(&provider, |it| it.depth(4).slow(Slow::Wait));
        let (mut reader, victim) = (place.spawn(holder), place.spawn(holder));
        reader.line.say(499);
        victim.stop();
        publish(&mut publisher, 0..4);
        publisher.set_timeout(Some(Duration::from_millis(20)));
        let sent = (4..20).find(|it| publisher.publish(&message(*it)[..]).is_err());
        let sent = sent.filter(|sent| *sent <= 8).expect("it did not wait");
        publisher.set_timeout(Some(tautline_tests::endpoints::TIMEOUT));
        drop(victim);
        publish(&mut publisher, sent..500);
        drop(publisher);
        reader.line.pause();
        assert_eq!((reader.line.hear(), reader.line.hear()), (500, 0));
    }
}

#[test]
fn a_waiting_publisher_s_end_outlasts_its_timeout_for_a_subscriber_that_keeps_reading() {
    const LONG: usize = 1 << 20;
    const TIMEOUT: Duration = Duration::from_secs(2);
    let (place, mut publisher) = Place::open("tcp", |it| {
        let topic = it.config(config("tcp").timeout(TIMEOUT));
        topic.depth(32).max_len(LONG).slow(Slow::Wait)
    });
    let mut subscriber = place.subscribe();
    (0..32).for_each(|it| publisher.publish(&pattern(it, LONG)[..]).unwrap());
    let closing = std::thread::spawn(|| drop(publisher));
    for sequence in 0..32 {
        std::thread::sleep(TIMEOUT / 20);
        assert!(subscriber.recv().unwrap().to_vec() == pattern(sequence, LONG));
    }
    assert_eq!(end(subscriber.recv()), End::Closed);
    closing.join().unwrap();
}

/// Its child tries the subscription while it holds a message itself.
pub fn forking_subscriber(line: &mut Line) {
    let mut subscriber = Topic::new(&line.hear::<String>()).subscriber().unwrap();
    let first = subscriber.recv().unwrap();
    let Some(child) = crate::manners::fork() else {
        drop(first);
        let refusals = [subscriber.try_recv().err(), subscriber.recv().err()];
        let is_refused = refusals
            .iter()
            .all(|it| matches!(it, Some(Error::Invalid(_))));
        std::process::exit(i32::from(!is_refused));
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    line.say("holding").pause();
    assert_eq!(check(Ok(first)), (3, 0));
}

#[test]
fn a_subscriber_s_forked_child_cannot_let_go_of_its_message() {
    let (place, mut publisher) = Place::open("shm", |it| it.depth(4).history(1));
    publish(&mut publisher, 0..4);
    let mut child = Child::spawn(forking_subscriber, &[&place.name]);
    child.line.pause();
    publish(&mut publisher, 4..2000);
    child.line.say("go");
    child.finish();
}

/// Has 300 topics under the usual limit on descriptors, and then for a while has none to spare.
pub fn crowded_publisher(line: &mut Line) {
    let (name, maximum): (String, _) = (line.hear(), getrlimit(Resource::Nofile).maximum);
    let current = Some(1024);
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    let open = |number| Topic::new(&format!("{name} {number}")).publisher().unwrap();
    let mut publishers = Vec::from_iter((0..300).map(open));
    let ballast = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
    line.say("full").pause();
    std::thread::sleep(Duration::from_millis(200));
    drop(ballast);
    publishers[299].wait_for_subscribers(1).unwrap();
    publish(&mut publishers[299], 0..1);
}

#[test]
fn hundreds_of_topics_fit_the_usual_descriptors_and_a_caller_outlasts_a_lack_of_them() {
    let name = format!("test {}", fastrand::u64(..));
    let mut child = Child::spawn(crowded_publisher, &[&name]);
    child.line.pause();
    child.line.say("calling");
    let mut subscriber = Topic::new(&format!("{name} 299")).subscriber().unwrap();
    assert_eq!(check(subscriber.recv()), (0, 0));
    child.finish();
}

#[test]
fn a_slow_subscriber_is_evicted_and_may_come_back() {
    for provider in providers() {
        let (place, mut publisher) = Place::open(&provider, |it| it.depth(4).slow(Slow::Evict));
        let mut slow = place.subscribe();
        publish(&mut publisher, 0..100);
        assert_eq!(publisher.subscribers(), 0);
        while let Ok(sample) = slow.recv() {
            assert!(matches!(check(Ok(sample)), (..4, 0)));
        }
        assert_eq!(end(slow.try_recv()), End::Evicted);
        let mut again = place.subscribe();
        publish(&mut publisher, 100..101);
        assert_eq!(check(again.recv()), (100, 0));
    }
}

#[test]
fn a_late_subscriber_gets_the_history_of_an_idle_publisher_and_then_the_end() {
    for provider in providers() {
        let (place, mut publisher) = Place::open(&provider, |it| it.depth(8).history(3));
        publish(&mut publisher, 0..20);
        let mut late = place.subscribe();
        (17..20).for_each(|sequence| assert_eq!(check(late.recv()), (sequence, 0)));
        late.set_timeout(Some(Duration::from_millis(1)));
        assert!(matches!(late.recv(), Err(Error::TimedOut(_))));
        late.set_timeout(None);
        publish(&mut publisher, 20..28);
        drop(publisher);
        (20..28).for_each(|sequence| assert_eq!(check(late.recv()), (sequence, 0)));
        assert_eq!(end(late.recv()), End::Closed);
    }
}

#[test]
fn long_and_typed_messages_are_built_and_read_in_place() {
    for provider in providers() {
        let (place, mut publisher) = Place::open(&provider, |it| it.depth(4).max_len(4 << 20));
        // SAFETY: the publisher is this test.
        let mut subscriber = unsafe { place.subscribe().trust() };
        drop(publisher.loan(1).unwrap());
        for (seed, len) in [(1, 4 << 20), (2, 100_000), (3, 0)] {
            let mut loan = publisher.loan(4 << 20).unwrap();
            loan.truncate(len);
            loan.copy_from_slice(&pattern(seed, len));
            loan.commit();
        }
        let mut pair = publisher.loan_as::<[u64; 2]>().unwrap();
        *pair = [7, 9];
        pair.commit();
        for (seed, len) in [(1, 4 << 20), (2, 100_000), (3, 0)] {
            assert!(*subscriber.recv().unwrap() == pattern(seed, len));
        }
        let sample = subscriber.recv().unwrap();
        assert_eq!(
            (sample.view::<[u64]>(), sample.view::<u8>()),
            (Some(&[7, 9][..]), None)
        );
        assert!(matches!(
            publisher.loan((4 << 20) + 1),
            Err(Error::Invalid(_))
        ));
    }
}

#[test]
fn every_sleeper_is_woken_for_every_message() {
    let sleepy = config("shm").wait(Wait::Block);
    let (place, mut publisher) = Place::open("shm", |it| {
        it.depth(1).slow(Slow::Wait).config(sleepy.clone())
    });
    let topic = place.topic().config(sleepy);
    std::thread::scope(|scope| {
        for mut subscriber in [(); 5].map(|()| topic.subscriber().unwrap()) {
            scope.spawn(move || {
                (0..1000).for_each(|it| assert_eq!(check(subscriber.recv()), (it, 0)))
            });
        }
        // Sleeps that ended only by their limit would take 100 s.
        let began = std::time::Instant::now();
        for sequence in 0..1000 {
            publish(&mut publisher, sequence..sequence + 1);
            assert!(began.elapsed() < tautline_tests::endpoints::TIMEOUT);
        }
    });
}

#[test]
fn mistakes_are_named() {
    let says = |error: Error, words: &str| assert!(error.to_string().contains(words), "{error}");
    for provider in providers() {
        let (place, _publisher) = Place::open(&provider, |it| it.max_subscribers(1));
        says(place.topic().publisher().unwrap_err(), "has a publisher");
        let _only = place.subscribe();
        says(
            place.topic().dial(place.at, None).unwrap_err(),
            "max_subscribers",
        );

        let other = Topic::new(&format!("{} too", place.name)).config(config(&provider));
        says(other.dial(place.at, None).unwrap_err(), "not offered");
        let mut second = other.publisher().unwrap();
        says(second.listen(place.at, Some("word")).unwrap_err(), "token");
        assert_eq!(second.listen(place.at, None).unwrap(), place.at);
        let mut subscriber = other.dial(place.at, None).unwrap();
        publish(&mut second, 0..1);
        assert_eq!(check(subscriber.recv()), (0, 0));
    }
    let absent = Topic::new("absent").config(config("shm").timeout(Duration::ZERO));
    says(absent.subscriber().unwrap_err(), "no publisher");
    says(absent.clone().depth(0).publisher().unwrap_err(), "depth");
    says(
        absent.clone().history(5000).publisher().unwrap_err(),
        "history",
    );
    says(
        absent.max_len(usize::MAX).publisher().unwrap_err(),
        "max_len",
    );
    says(Topic::new(" ").publisher().unwrap_err(), "name");
}

/// Each shared mapping of this process: where it is, and whether it is a topic's ring.
fn shared_mappings() -> Vec<(*mut u8, usize, bool)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let parse = |line: &str| {
        let mut ends = line
            .split(['-', ' '])
            .map(|it| usize::from_str_radix(it, 16).unwrap());
        let (start, end) = (ends.next().unwrap(), ends.next().unwrap());
        (
            start as *mut u8,
            end - start,
            line.contains("tautline-topic"),
        )
    };
    maps.lines()
        .filter(|line| line.contains("memfd:tautline"))
        .map(parse)
        .collect()
}

fn scribble(random: &mut fastrand::Rng, start: *mut u8, len: usize) {
    for word in 0..len / 8 {
        let value = random.u64(..) >> random.u32(..64);
        // SAFETY: the pages are mapped and writable, and the library allows for any change to them.
        unsafe { start.cast::<u64>().add(word).write_volatile(value) };
    }
}

/// Publishes three messages, and then scribbles on its ring if it is given a seed.
pub fn wayward_publisher(line: &mut Line) {
    let (place, mut publisher) = Place::open(&line.hear::<String>(), |it| it.depth(8).history(3));
    publish(&mut publisher, 0..3);
    place.tell(line);
    let mut random = fastrand::Rng::with_seed(line.hear());
    for (start, ..) in shared_mappings().into_iter().filter(|it| it.2) {
        (0..1000).for_each(|_| scribble(&mut random, start, 4096));
    }
    line.say("done").pause();
}

#[test]
fn a_killed_publisher_leaves_its_messages_and_frees_its_name() {
    for provider in providers() {
        let mut child = Child::spawn(wayward_publisher, &[&provider]);
        let place = Place::hear(&mut child.line);
        let mut subscriber = place.subscribe();
        (0..2).for_each(|sequence| assert_eq!(check(subscriber.recv()), (sequence, 0)));
        let held = subscriber.recv();
        drop(child);
        assert_eq!(check(held), (2, 0));
        assert_eq!(end(subscriber.recv()), End::Lost);
        eventually(|| place.topic().publisher().ok());
    }
}

#[test]
fn a_publisher_that_scribbles_gives_garbage_or_an_error_and_nothing_worse() {
    for seed in 0..10 {
        let mut child = Child::spawn(wayward_publisher, &[&"shm"]);
        let place = Place::hear(&mut child.line);
        let mut subscribers = [(); 4].map(|()| place.topic().subscriber().unwrap());
        child.line.say(seed);
        while !child.line.has_news() {
            for sample in subscribers.iter_mut().flat_map(|it| it.try_recv().ok()?) {
                assert!(sample.to_vec().len() <= 4096);
            }
        }
        drop(child);
        for subscriber in &mut subscribers {
            let ended = (0..100).find_map(|_| subscriber.recv().err());
            assert!(matches!(ended, Some(Error::Ended(_))), "{ended:?}");
        }
    }
}

/// Writes to all that it can, and fails if that includes the ring.
pub fn wayward_subscriber(line: &mut Line) {
    let _subscriber = Place::hear(line).topic().subscriber().unwrap();
    line.say("joined");
    let (mut random, mappings) = (fastrand::Rng::with_seed(1), shared_mappings());
    assert_eq!(mappings.len(), 3);
    while !line.has_news() {
        for &(start, len, is_ring) in &mappings {
            if is_ring {
                // SAFETY: it only asks for more rights to pages that are mapped.
                let refused = unsafe { libc::mprotect(start.cast(), len, libc::PROT_WRITE) };
                assert_ne!(refused, 0);
            } else {
                scribble(&mut random, start, 64);
            }
        }
    }
}

#[test]
fn a_subscriber_that_scribbles_spoils_no_message() {
    let (place, mut publisher) = Place::open("shm", |it| it.depth(4).max_len(1 << 20));
    let (mut scribbler, mut subscriber) = (place.spawn(wayward_subscriber), place.subscribe());
    for sequence in 0..5000 {
        publish(&mut publisher, sequence..sequence + 1);
        assert_eq!(check(subscriber.recv()), (sequence, 0));
    }
    scribbler.line.say("stop");
    scribbler.finish();
}

/// Outlives many subscribers that die holding a message, and many publishers.
pub fn survivor(line: &mut Line) {
    let provider: String = line.hear();
    let (place, mut publisher) = Place::open(&provider, |it| it.depth(2).max_subscribers(1));
    let mut round = |number: u64| {
        let mut victim = place.spawn(holder);
        publish(&mut publisher, number * 300..number * 300 + 1);
        victim.line.pause();
        publish(&mut publisher, number * 300 + 1..number * 300 + 300);
        drop(victim);
        eventually(|| (publisher.subscribers() == 0).then_some(()));

        let mut victim = Child::spawn(wayward_publisher, &[&provider]);
        let mut subscriber = Place::hear(&mut victim.line).subscribe();
        drop(victim);
        while subscriber.recv().is_ok() {}
    };
    round(0);
    let before = Holdings::now();
    (1..8).for_each(round);
    eventually(|| {
        let now = Holdings::now();
        (now.descriptors <= before.descriptors && now.mappings <= before.mappings).then_some(())
    });
}

#[test]
fn killed_subscribers_and_publishers_leak_nothing() {
    for provider in providers() {
        Child::spawn(survivor, &[&provider]).finish();
    }
}
