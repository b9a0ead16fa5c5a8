//! The total limit on unreceived messages, and what both sides hear when they are in the way.

use tautline::{Endpoint, Error, Event, Filter, Label, Level, LossKind};
use tautline_tests::endpoints::{carry, config, eventually, loss, open, providers};
use tautline_tests::process::{Child, Holdings, Line};

const TOTAL: usize = 64 << 20;
const LEN: usize = 4097;

fn blocked(endpoint: &mut Endpoint) -> tautline::Backlog {
    loop {
        if let Event::Blocked(backlog) = endpoint.next_event().unwrap() {
            return (*backlog).clone();
        }
    }
}

#[test]
fn both_sides_hear_which_messages_are_in_the_way() {
    for provider in providers() {
        let (mut sender, mut receiver) = (
            open(&provider),
            config(&provider).unexpected_limit(0).open().unwrap(),
        );
        let (to, from) = carry(&mut sender, &mut receiver, 8);
        let sends = Vec::from_iter(
            (0..4000).map(|number| sender.post_send(to, 10 + number % 2, vec![0; 200])),
        );
        let (theirs, ours) = (blocked(&mut sender), blocked(&mut receiver));
        assert_eq!(
            (theirs.peer, theirs.is_here, ours.peer, ours.is_here),
            (to, false, from, true)
        );
        for backlog in [theirs, ours] {
            assert_eq!(
                (backlog.tags, backlog.bytes),
                (vec![10, 11], 200 * backlog.messages)
            );
            assert_eq!(backlog.messages, (1 << 20) / (200 + 256));
        }
        sends
            .iter()
            .for_each(|_| _ = receiver.recv(Filter::ANY_TAG, &mut [0; 200]).unwrap());
    }
}

/// Opens clients, and has each send until it has no credit. It says how many messages went.
pub fn crowd(line: &mut Line) {
    let (server, count): (tautline::Address, usize) = (line.hear(), line.hear());
    let (mut clients, mut sent) = (Vec::new(), 0);
    for _ in 0..count {
        let mut client = open("tcp");
        let peer = client.peer(&server).unwrap();
        let label = Label::tag(2).until(Level::Delivered);
        // The answer to a message follows any credit that the earlier ones have earned.
        while client.send(peer, label, b"").is_ok() {
            let before = sent;
            while client.try_send(peer, 1, &[0; LEN]).is_ok() {
                sent += 1;
            }
            if sent == before {
                break;
            }
        }
        clients.push(client);
    }
    line.say(sent).pause();
}

fn resident() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

pub fn overrun(_: &mut Line) {
    let mut server = config("tcp").total_unexpected_limit(TOTAL).open().unwrap();
    server.listen("127.0.0.1:0", None).unwrap();
    let (before, heap) = (resident(), Holdings::now().heap);
    let mut child = Child::spawn(crowd, &[&server.address(), &40]);
    let sent: usize = child.line.hear();
    assert!(sent * LEN > TOTAL / 2, "only {sent} were taken");
    assert!(Holdings::now().heap < heap + TOTAL / 4 * 5);

    let mut newcomer = open("tcp");
    let peer = newcomer.peer(&server.address()).unwrap();
    let refused = newcomer.send(peer, Label::tag(3).until(Level::Delivered), b"");
    assert!(
        refused
            .as_ref()
            .is_err_and(|why| why.to_string().contains("unreceived")),
        "{refused:?}"
    );
    assert_eq!(loss(refused), LossKind::Refused);
    assert!(matches!(newcomer.flush(peer), Err(Error::PeerGone(_))));

    drop(child);
    (0..sent).for_each(|_| assert_eq!(server.recv(1, &mut [0; LEN]).unwrap().len, LEN));
    carry(&mut newcomer, &mut server, 8);
    // The sanitizer's allocator keeps what is freed.
    eventually(|| (cfg!(address_sanitizer) || resident() < before + TOTAL / 4).then_some(()));
}

#[test]
fn many_senders_stay_within_the_total_and_their_memory_goes_back() {
    Child::spawn(overrun, &[]).finish();
}
