//! A publisher's or a subscriber's place among the process's endpoints, which tells it of a fork.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::progress::{Member, Membership, Services};
use crate::{Error, Result};

const FORKED: Error = Error::Invalid(
    "this publisher or subscriber belongs to the process that opened it; a forked child must open its own",
);

struct Shared {
    is_forked: AtomicBool,
    visit: Box<dyn Fn() + Send + Sync>,
}

impl Member for Shared {
    fn visit(&self, _: u64) {
        (self.visit)();
    }

    fn is_settled(&self, _: bool) -> Option<bool> {
        Some(true)
    }

    fn disown(&self) {
        self.is_forked.store(true, Relaxed);
    }
}

pub(super) struct Enrolment {
    shared: Arc<Shared>,
    /// The progress thread calls `visit` when a descriptor with this token is ready.
    pub token: u64,
    membership: Option<Membership>,
}

impl Enrolment {
    pub fn new(services: Services, visit: impl Fn() + Send + Sync + 'static) -> Self {
        let shared = Arc::new(Shared {
            is_forked: AtomicBool::new(false),
            visit: Box::new(visit),
        });
        let membership = Membership::new(Arc::clone(&shared) as _, services);
        Self {
            shared,
            token: membership.token,
            membership: Some(membership),
        }
    }

    /// Whether this process is a forked child of the one that enrolled.
    #[inline(always)]
    pub fn is_forked(&self) -> bool {
        self.shared.is_forked.load(Relaxed)
    }

    /// Fails in a forked child.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        if self.is_forked() {
            Err(FORKED)
        } else {
            Ok(())
        }
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        match self.membership.take() {
            Some(membership) if !self.is_forked() => membership.leave(),
            _ => {}
        }
    }
}

impl fmt::Debug for Enrolment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Enrolment")
    }
}
