//! The endpoint behind a port that topics listen on, and who drives it.
//!
//! A publisher sends what can go at once, and the progress thread sends the rest when its turn comes.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, TryLockError, Weak};

use super::feeds::{Feeds, Offer};
use crate::locking::lock;
use crate::{Config, Endpoint, Error, Progress, Result};

/// What publishers and the progress thread take turns with.
#[derive(Debug)]
struct Shared {
    /// It is empty once the relay has gone.
    state: Mutex<Option<(Endpoint, Feeds)>>,
    /// Asks whoever has the state for one more turn, so that a publisher never waits for it.
    is_due: AtomicBool,
    /// The topics that have something to send in that turn.
    news: Mutex<VecDeque<Arc<Offer>>>,
}

impl Shared {
    fn serve(&self) {
        self.is_due.store(true, SeqCst);
        loop {
            // Either the asker gets the lock, or the one that lets go of it sees the request.
            fence(SeqCst);
            if !self.is_due.load(SeqCst) {
                return;
            }
            let mut state = match self.state.try_lock() {
                Ok(state) => state,
                Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => return,
            };
            self.is_due.swap(false, SeqCst);
            if let Some((endpoint, feeds)) = &mut *state {
                // Topics that are listed meanwhile wait until subscribers have been heard.
                let listed = lock(&self.news).len();
                for offer in (0..listed).filter_map(|_| lock(&self.news).pop_front()) {
                    offer.is_listed.swap(false, SeqCst);
                    feeds.forward(endpoint, &offer);
                }
                feeds.serve(endpoint);
            }
        }
    }
}

/// One port, for any number of topics.
#[derive(Debug)]
pub(super) struct Relay {
    pub at: SocketAddr,
    token: Option<String>,
    process: u32,
    shared: Arc<Shared>,
}

impl Relay {
    /// The relay of this process that listens there, or else a new one.
    pub fn get(at: impl ToSocketAddrs, token: Option<&str>, config: &Config) -> Result<Arc<Self>> {
        static ALL: Mutex<Vec<Weak<Relay>>> = Mutex::new(Vec::new());
        let places = at
            .to_socket_addrs()
            .map_err(|error| Error::os("listening for subscribers", error))?;
        let (places, process) = (Vec::from_iter(places), std::process::id());
        let mut all = lock(&ALL);
        all.retain(|relay| relay.strong_count() > 0);
        let mut known = all.iter().filter_map(Weak::upgrade);
        if let Some(relay) = known.find(|it| it.process == process && places.contains(&it.at)) {
            let differs = Error::Invalid("topics that share a port must share its token");
            return (relay.token.as_deref() == token)
                .then_some(relay)
                .ok_or(differs);
        }
        let mut endpoint = config.clone().progress(Progress::Auto).open()?;
        let at = endpoint.listen(&places[..], token)?;
        let shared = Arc::new(Shared {
            state: Mutex::new(None),
            is_due: AtomicBool::new(false),
            news: Mutex::default(),
        });
        let (weak, mut state) = (Arc::downgrade(&shared), lock(&shared.state));
        endpoint.on_background_progress(move || {
            weak.upgrade().inspect(|shared| shared.serve());
            true
        });
        let feeds = Feeds::new(&mut endpoint);
        *state = Some((endpoint, feeds));
        drop(state);
        let relay = Arc::new(Self {
            at,
            token: token.map(Into::into),
            process,
            shared,
        });
        all.push(Arc::downgrade(&relay));
        Ok(relay)
    }

    /// Waits for a turn.
    pub fn with<R>(&self, work: impl FnOnce(&mut Endpoint, &mut Feeds) -> R) -> R {
        let mut state = lock(&self.shared.state);
        let (endpoint, feeds) = state.as_mut().expect("it lasts as long as the relay");
        let result = work(endpoint, feeds);
        drop(state);
        self.shared.serve();
        result
    }

    /// Sends what is new in a topic and hears subscribers, or has the thread whose turn it is do so.
    pub fn serve(&self, offer: &Arc<Offer>) {
        if !offer.is_listed.swap(true, SeqCst) {
            lock(&self.shared.news).push_back(Arc::clone(offer));
        }
        self.shared.serve();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // The progress thread may be the last to let go of `shared`, and must not close an endpoint.
        let state = lock(&self.shared.state).take();
        drop(state);
    }
}
