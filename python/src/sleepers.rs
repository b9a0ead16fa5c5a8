//! Threads and event loops that wait for an endpoint without holding it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use tautline::{Endpoint, Error, Result};

/// Wakes one sleeper.
pub struct Bell {
    pub own: OwnedFd,
    /// The endpoint's descriptor, which stays open for as long as somebody may wait on it.
    pub traffic: OwnedFd,
}

impl Bell {
    pub fn new(endpoint: &mut Endpoint) -> Result<Arc<Self>> {
        let traffic = endpoint.wait_fd()?.try_clone_to_owned();
        let made = traffic.and_then(|traffic| {
            let own = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            Ok(Arc::new(Self { own, traffic }))
        });
        let failed = |error| format!("making a descriptor to wait on: {error}; raise ulimit -n");
        made.map_err(|error| Error::System(failed(error).into()))
    }

    pub fn ring(&self) {
        // It fails only if the count is full, which wakes the sleeper as well.
        let _ = rustix::io::write(&self.own, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.own, &mut [0; 8]);
    }

    /// A signal may end it early.
    pub fn sleep(&self, role: Role, limit: Duration) {
        let mut fds = [&self.own, &self.traffic].map(|fd| PollFd::new(fd, PollFlags::IN));
        let count = 1 + usize::from(role == Role::Leader);
        let _ = poll(&mut fds[..count], Timespec::try_from(limit).ok().as_ref());
        self.clear();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The one thread that also wakes for the endpoint's traffic.
    Leader,
    Follower,
    /// It wakes for traffic too, but may be busy, so threads cannot rely on it.
    EventLoop,
}

#[derive(Default)]
pub struct Sleepers(Vec<(Arc<Bell>, Role)>);

impl Sleepers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn find(&self, wanted: Role) -> Option<usize> {
        self.0.iter().position(|(_, role)| *role == wanted)
    }

    pub fn role_for_thread(&self) -> Role {
        self.find(Role::Leader)
            .map_or(Role::Leader, |_| Role::Follower)
    }

    pub fn add(&mut self, bell: &Arc<Bell>, role: Role) {
        self.0.push((Arc::clone(bell), role));
    }

    pub fn remove(&mut self, bell: &Arc<Bell>) {
        self.0.retain(|(other, _)| !Arc::ptr_eq(bell, other));
    }

    /// Sees to it that somebody makes progress when there is traffic, or now if it cannot wait.
    pub fn keep_watch(&mut self, can_wait: bool) {
        if let (None, Some(at)) = (self.find(Role::Leader), self.find(Role::Follower)) {
            self.0.remove(at).0.ring();
        }
        let is_needed = |(_, role): &mut (_, Role)| !can_wait && *role != Role::Follower;
        self.0
            .extract_if(.., is_needed)
            .for_each(|(bell, _)| bell.ring());
    }

    pub fn wake_all(&mut self) {
        self.0.drain(..).for_each(|(bell, _)| bell.ring());
    }
}
