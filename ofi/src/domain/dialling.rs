//! Finds the endpoint at a host and port, without holding up the program's other peers.

#![forbid(unsafe_code)]

use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tautline::{Address, Inquiry};
use tautline_abi::libfabric::*;

use crate::status::{self, Status};

/// How long calls meet `FI_EAGAIN` for a server that is not there, before one fails.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long the first call waits. A server that is there answers sooner.
const FIRST_WAIT: Duration = Duration::from_millis(50);
const PAUSE: Duration = Duration::from_micros(100);

/// An inquiry moves only during calls, so after a longer gap between two it begins afresh.
const GAP: Duration = Duration::from_secs(1);

/// Each inquiry, with the times of its first call and its last.
#[derive(Default)]
pub struct Dialling(HashMap<SocketAddr, (Inquiry, Instant, Instant)>);

impl Dialling {
    /// `FI_EAGAIN` until the answer has come.
    pub fn ask(
        &mut self,
        at: SocketAddr,
        token: Option<&str>,
        mut idle: impl FnMut(),
    ) -> Status<Address> {
        let failed = |error| status::of(&error);
        self.0.retain(|_, (.., asked)| asked.elapsed() < GAP);
        let (wait, (inquiry, began, asked)) = match self.0.entry(at) {
            Entry::Occupied(entry) => (Duration::ZERO, entry.into_mut()),
            Entry::Vacant(entry) => {
                let inquiry = Inquiry::new(at, token).map_err(failed)?;
                (
                    FIRST_WAIT,
                    entry.insert((inquiry, Instant::now(), Instant::now())),
                )
            }
        };
        *asked = Instant::now();
        let answer = loop {
            match inquiry.poll().transpose() {
                Some(answer) => break answer,
                None if began.elapsed() >= PATIENCE => break Err(inquiry.give_up()),
                None if began.elapsed() >= wait => return Err(FI_EAGAIN),
                None => {
                    // The server may be this endpoint, or be asking it the same.
                    idle();
                    std::thread::sleep(PAUSE);
                }
            }
        };
        self.0.remove(&at);
        answer.map_err(failed)
    }
}
