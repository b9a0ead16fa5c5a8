//! Operations wait for the kernels that they are ordered after, and hold up nothing that they need not.

use tautline::{Access, Error, Ticket};
use tautline_tests::endpoints::pattern;

use crate::memory::{Kernel, Kind, Memory, assert_same, holding};
use crate::side::Side;
use crate::transfers::swap_windows;

const SIZES: [usize; 3] = [100, 40_000, 1 << 20];

#[track_caller]
fn assert_waits(side: &mut Side, ticket: Ticket) {
    for _ in 0..200 {
        assert!(
            side.endpoint.test(ticket).is_none(),
            "it did not wait for its stream"
        );
    }
}

pub fn messages(side: &mut Side) {
    let mut kernel = Kernel::new();
    for len in SIZES {
        let (buffer, other) = (holding(&vec![0; len]), holding(&pattern(1, len)));
        // A send takes what its kernel wrote, and a later one stays behind it.
        if side.is_first {
            let first = side
                .endpoint
                .post_send(side.peer, 1, kernel.launch(&buffer, 7));
            let second = side.endpoint.post_send(side.peer, 1, vec![8]);
            assert_waits(side, first);
            kernel.release();
            side.done(first);
            side.done(second);
        } else {
            assert_eq!(side.run(|it, _| it.post_recv(1, buffer.clone())).len, len);
            assert_eq!(side.run(|it, _| it.post_recv(1, vec![0])).len, 1);
            assert_same(&buffer.to_vec().unwrap(), &vec![7; len], len);
        }
        side.meet();
        // A receive is not written over by its kernel, and a later one does not wait for that.
        if side.is_first {
            let first = side.endpoint.post_send(side.peer, 2, other.clone());
            side.run(|it, to| it.post_send(to, 2, buffer.clone()));
            side.done(first);
        } else {
            let first = side.endpoint.post_recv(2, kernel.launch(&buffer, 9));
            side.run(|it, _| it.post_recv(2, other.clone()));
            assert_waits(side, first);
            kernel.release();
            side.done(first);
            kernel.finish();
            assert_same(&buffer.to_vec().unwrap(), &pattern(1, len), len);
            assert_same(&other.to_vec().unwrap(), &vec![7; len], len);
        }
    }
}

pub fn requests(side: &mut Side) {
    let (mut kernel, window) = (Kernel::new(), Memory::new(Kind::Plain, 2 << 20));
    let (key, theirs) = swap_windows(side, &window, Access::ReadWrite);
    for (value, len) in (1..)
        .zip(SIZES)
        .filter(|_| side.is_first)
        .collect::<Vec<_>>()
    {
        let (from, into) = (holding(&vec![0; len]), holding(&vec![0; len]));
        let put = side.endpoint.post_put(theirs, kernel.launch(&from, value));
        side.endpoint
            .put(theirs.at(1 << 20), b"it overtakes")
            .unwrap();
        assert_waits(side, put);
        kernel.release();
        side.done(put);
        let get = side.endpoint.post_get(theirs, kernel.launch(&into, 0xff));
        assert_waits(side, get);
        kernel.release();
        side.done(get);
        kernel.finish();
        assert_same(&into.to_vec().unwrap(), &vec![value; len], len);
    }
    side.meet();
    side.endpoint.revoke(key);
}

pub fn cancelling(side: &mut Side) {
    let (mut kernel, buffer) = (Kernel::new(), holding(&[0; 100]));
    let (key, theirs) = swap_windows(side, &Memory::Device(buffer.clone()), Access::Write);
    let (endpoint, held) = (&mut side.endpoint, kernel.launch(&buffer, 1));
    let tickets = [
        endpoint.post_send(side.peer, 1, held.clone()),
        endpoint.post_recv(2, held.clone()),
        endpoint.post_put(theirs, held),
    ];
    let behind = endpoint.post_send(side.peer, 1, vec![2]);
    for ticket in tickets {
        assert!(side.endpoint.cancel(ticket));
        assert!(matches!(side.outcome(ticket), Err(Error::Cancelled)));
    }
    side.done(behind);
    assert_eq!(side.run(|it, _| it.post_recv(1, vec![0; 100])).len, 1);
    // A message that has arrived for an abandoned receive is never written.
    let abandoned = side.endpoint.post_recv(3, kernel.launch(&buffer, 4));
    side.endpoint.send(side.peer, 3, &[5; 100]).unwrap();
    side.endpoint.send(side.peer, 4, &[]).unwrap();
    side.endpoint.recv(4, &mut []).unwrap();
    side.endpoint.abandon(abandoned);
    kernel.finish();
    for _ in 0..200 {
        side.endpoint.progress();
    }
    assert_same(&buffer.to_vec().unwrap(), &[4; 100], "an abandoned receive");
    side.endpoint.revoke(key);
}
