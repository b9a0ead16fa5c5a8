//! A process that serves every kind of traffic, and is a client of the nodes that it is told to meet.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{JoinHandle, spawn};
use std::time::{Duration, Instant};

use fastrand::Rng;
use tautline::{End, Error, LossKind, Result};
use tautline_tests::endpoints::TIMEOUT;
use tautline_tests::process::{Holdings, Line, abort_on_panic};

use super::visit::{FAILOVERS, LONGEST_ROUND_MS, ROUNDS, Tally, Visit};
use super::{calls, feeds, messages};

type Work = fn(&mut Visit) -> Result<()>;

const CLIENTS: [(&str, Work); 4] = [
    ("messages", messages::visit),
    ("lossless feed", feeds::visit_lossless),
    ("lossy feed", feeds::visit_lossy),
    ("calls", calls::visit),
];

struct Client {
    tally: Arc<Tally>,
    /// Whether its server is about to be killed, which alone excuses a failure.
    is_mourning: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Client {
    fn start(name: String, work: Work, mut visit: Visit) -> Self {
        let (tally, is_mourning) = (Arc::clone(&visit.tally), Arc::<AtomicBool>::default());
        let is_excused = Arc::clone(&is_mourning);
        let run = move || match (work(&mut visit), is_excused.load(SeqCst)) {
            (Ok(()), false) | (Err(Error::Ended(End::Lost)), true) => {}
            (Err(Error::PeerGone(gone)), true) if gone.loss.kind != LossKind::Misbehaved => {}
            (outcome, _) => panic!("{outcome:?}"),
        };
        let thread = std::thread::Builder::new().name(name).spawn(run).unwrap();
        Self {
            tally,
            is_mourning,
            thread,
        }
    }

    fn await_rounds(&self, rounds: u64) {
        let began = Instant::now();
        while self.tally.rounds.load(SeqCst) < rounds {
            let name = self.thread.thread().name().unwrap();
            assert!(began.elapsed() < 2 * TIMEOUT, "{name} is stuck");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// A client of a node that was killed must find that out by itself.
    fn leave(self) {
        let is_mourning = self.is_mourning.load(SeqCst);
        self.tally.is_over.store(!is_mourning, SeqCst);
        self.thread.join().unwrap();
    }
}

pub fn node(line: &mut Line) {
    let (me, mut rng) = (line.hear::<usize>(), Rng::with_seed(line.hear()));
    abort_on_panic();
    if std::env::var_os("LAB_WARNINGS").is_some() {
        let logger = tracing_subscriber::fmt().with_thread_names(true);
        let logger = logger.with_max_level(tracing::Level::WARN);
        logger.with_writer(std::io::stderr).init();
    }
    spawn(messages::server(me));
    spawn(calls::server(me));
    for publisher in feeds::publishers(me, &mut rng) {
        spawn(publisher);
    }
    line.say("serving");

    let mut clients = HashMap::<usize, Vec<Client>>::new();
    loop {
        let (order, node, ip): (String, usize, IpAddr) = (line.hear(), line.hear(), line.hear());
        let visitors = clients.entry(node).or_default();
        match order.as_str() {
            "meet" => {
                visitors.extend(CLIENTS.map(|(name, work)| {
                    let visit = Visit {
                        node,
                        ip,
                        is_near: node % 2 == me % 2,
                        rng: rng.fork(),
                        tally: Arc::default(),
                    };
                    Client::start(format!("{me} to {node}: {name}"), work, visit)
                }));
                visitors.iter().for_each(|client| client.await_rounds(1));
            }
            "check" => {
                let done = Vec::from_iter(visitors.iter().map(|it| it.tally.rounds.load(SeqCst)));
                (visitors.iter().zip(done)).for_each(|(it, done)| it.await_rounds(done + 1));
            }
            "mourn" => (visitors.iter()).for_each(|it| it.is_mourning.store(true, SeqCst)),
            "leave" => visitors.drain(..).for_each(Client::leave),
            "count" => {
                let now = Holdings::now();
                line.say(now.descriptors).say(now.mappings).say(now.heap);
                continue;
            }
            "report" => {
                line.say(format_args!(
                    "{ROUNDS:?} rounds, the longest of {LONGEST_ROUND_MS:?} ms, \
                     and {FAILOVERS:?} failovers of messages"
                ));
                continue;
            }
            _ => panic!("unknown order {order}"),
        }
        line.say("done");
    }
}
