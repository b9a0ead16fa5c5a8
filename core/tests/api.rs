//! What the public types promise beyond their methods.

use std::fmt::Debug;
use std::hash::Hash;

use tautline::launch::{self, Job};
use tautline::select::{Candidate, Choice, InputError, Inventory, NoProvider, Report, Request};
use tautline::*;

/// Compiles only if each type meets the bounds.
macro_rules! assert_all {
    ([$($bounds:tt)+]: $($kind:ty),+) => {{
        fn check<T: $($bounds)+>() {}
        $(check::<$kind>();)+
    }};
}

const _: fn() = || {
    assert_all!([Send + Debug]: Endpoint, Job);
    assert_all!([Send + Sync + Debug]: Buffer, SharedBuffer, Claim, Completion, Event, Inventory);
    assert_all!([Send + Sync + Debug + Clone + Default + Eq]: Config, Counters, Report, Request);
    assert_all!([Send + Sync + Debug + Clone + Eq]: Candidate, Choice, Gone, Route);
    assert_all!([Send + Sync + Debug + Copy + Eq + Hash]:
        Access, Address, Atomic<u64>, Caps, Denial, Filter, Key, Label, Level, LossKind, Message,
        Peer, Scoped, Stall, Target, Ticket, Wait);
    assert_all!([Send + Sync + Clone + std::error::Error + 'static]:
        AddressError, Error, InputError, NoProvider, launch::Error);
    #[cfg(feature = "tokio")]
    assert_all!([Send + Sync + Debug + Clone]: AsyncEndpoint);
};

#[test]
#[cfg(feature = "shm")]
fn debug_output_shows_no_token_key_or_message() {
    let mut endpoint = Config::new().providers("shm").open().unwrap();
    endpoint.listen("127.0.0.1:0", Some("sesame")).unwrap();
    let memory = endpoint.alloc(8).unwrap();
    let key = u64::from(endpoint.register(&memory, Access::Read));
    let own = endpoint.peer(&endpoint.address()).unwrap();
    let _unreceived = endpoint.post_send(own, 1, b"private".to_vec());

    let shown = format!("{endpoint:?}");
    let listed = |bytes: &[u8]| format!("{bytes:?}").replace(['[', ']'], "");
    for secret in [listed(b"sesame"), listed(b"private"), key.to_string()] {
        assert!(!shown.contains(&secret), "{secret} is in {shown}");
    }
    assert!(shown.contains("shm on memory"), "{shown}");
}
