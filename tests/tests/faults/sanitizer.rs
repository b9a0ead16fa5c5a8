//! A planted bug, which shows that the lab's `sanitizer` suite can see Tautline's copies.

use tautline::RawBytes;
use tautline_tests::endpoints::{eventually, open, providers};

#[test]
#[ignore = "it must crash"]
fn receive_into_freed_memory() {
    let len = std::env::var("LAB_LEN").unwrap().parse().unwrap();
    let [mut from, mut to] = [(); 2].map(|()| open(&providers()[0]));
    let freed = RawBytes::new(vec![0; len].as_mut_ptr(), len);
    // SAFETY: none, on purpose. The sanitizer ends the process at the first access.
    let receive = unsafe { to.post_recv_raw(1, &[freed]) };
    let peer = from.peer(&to.address()).unwrap();
    let _ = from.post_send(peer, 1, vec![1; len]);
    let _ = eventually(|| {
        from.progress();
        to.progress();
        to.test(receive)
    });
}
