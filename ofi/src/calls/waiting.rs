//! What the blocking calls of queues and counters share.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use tautline_abi::libfabric::*;

use super::{Member, Object};
use crate::bell::Bell;
use crate::domain::{Domain, Outputs};
use crate::status::Status;

/// About what a sleep and its wake-up cost.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(10);
/// A program that polls in vain this often gives way, in case its peer needs this core.
const POLLS_PER_YIELD: u32 = 1024;

pub(super) struct Deadline(Option<Instant>);

impl Deadline {
    /// A negative timeout is none.
    pub fn after(milliseconds: c_int) -> Self {
        let timeout = u64::try_from(milliseconds).ok().map(Duration::from_millis);
        Self(timeout.map(|timeout| Instant::now() + timeout))
    }

    /// `None` once it has passed.
    pub fn left(&self) -> Option<Duration> {
        self.0.map_or(Some(Duration::MAX), |at| {
            at.checked_duration_since(Instant::now())
        })
    }
}

/// Follows a poll that found nothing, outside the domain's gate.
#[inline(always)]
pub(super) fn relax(idle_polls: u32) {
    match idle_polls % POLLS_PER_YIELD == POLLS_PER_YIELD - 1 {
        true => std::thread::yield_now(),
        false => std::hint::spin_loop(),
    }
}

/// `FI_GETWAIT` and `FI_GETWAITOBJ`.
pub(super) unsafe fn answer_wait_query(bell: Option<&Bell>, command: c_int, to: Void) -> Status {
    *to.cast::<c_int>() = match command {
        FI_GETWAIT => bell.ok_or(FI_ENODATA)?.raw_fd(),
        FI_GETWAITOBJ => bell.map_or(FI_WAIT_NONE, |_| FI_WAIT_FD),
        _ => return Err(FI_ENOSYS),
    };
    Ok(())
}

/// The object, if it is a completion queue or a counter.
pub(super) unsafe fn output<'a>(object: *mut fid) -> Status<&'a Member> {
    match (*object).fclass {
        FI_CLASS_CQ => Ok(Object::<fid_cq>::own(object)),
        FI_CLASS_CNTR => Ok(Object::<fid_cntr>::own(object)),
        _ => Err(FI_EINVAL),
    }
}

impl Member {
    /// Adds a queue or a counter, with a wait object of this kind.
    pub(super) fn add_waitable(
        &self,
        kind: c_int,
        add: impl FnOnce(&mut Domain) -> usize,
    ) -> Status<Self> {
        let bell = Bell::of_kind(kind)?;
        self.control(|domain| {
            bell.iter().try_for_each(|bell| domain.add_bell(bell))?;
            Ok(Self {
                bell,
                ..self.sibling(add(domain))
            })
        })
    }

    /// Prepares for the program's own sleep on the wait object. False if it must not sleep.
    pub(super) unsafe fn arm(&self, class: usize) -> Status<bool> {
        let is_met = |outputs: &Outputs| outputs.is_ready(class, self.index);
        let bell = self.bell.as_ref().ok_or(FI_EINVAL)?;
        Ok(self.transfer(|domain| Ok(domain.arm(bell, is_met)))? && !bell.take_signal())
    }

    /// Programs also wait on what they opened with no wait object, as other providers let them.
    unsafe fn poll_until(
        &self,
        deadline: &Deadline,
        is_met: impl Fn(&Outputs) -> bool,
    ) -> Status<bool> {
        loop {
            let (is_over, idle_polls) = self.transfer(|domain| {
                domain.progress();
                Ok((is_met(&domain.outputs), domain.idle_polls))
            })?;
            if is_over || deadline.left().is_none() {
                return Ok(is_over);
            }
            relax(idle_polls);
        }
    }

    /// Makes progress until the condition `is_met`, the deadline or a signal. True if it is met.
    pub(super) unsafe fn wait(
        &self,
        deadline: &Deadline,
        is_met: impl Fn(&Outputs) -> bool,
    ) -> Status<bool> {
        let began = Instant::now();
        let Some(bell) = &self.bell else {
            return self.poll_until(deadline, is_met);
        };
        loop {
            let waited = began.elapsed();
            let (is_over, nap) = self.transfer(|domain| {
                let may_sleep = waited >= SPIN && domain.arm(bell, &is_met);
                if waited < SPIN && !is_met(&domain.outputs) {
                    domain.progress();
                }
                let nap = may_sleep.then(|| match domain.needs_polling() {
                    true => (waited / 8).min(LONGEST_NAP),
                    false => Duration::MAX,
                });
                Ok((is_met(&domain.outputs), nap))
            })?;
            let Some(left) = deadline.left().filter(|_| !is_over && !bell.take_signal()) else {
                return Ok(is_over);
            };
            nap.map_or_else(std::hint::spin_loop, |nap| bell.sleep(nap.min(left)));
        }
    }
}
