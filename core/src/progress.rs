//! What happens to endpoints apart from their programs' calls: background progress, the process's
//! exit, and forks.

mod exit;
mod members;
mod presence;
mod thread;

use std::io;
use std::mem::ManuallyDrop;
use std::sync::Arc;

pub(crate) use self::exit::ExitSignal;
pub(crate) use self::members::Member;
pub(crate) use self::presence::{Presence, QUICK};
pub(crate) use self::thread::ProgressThread;

/// What all endpoints of the process share. It lasts as long as they do.
pub(crate) struct Services {
    pub exit: Arc<ExitSignal>,
    /// `None` for an endpoint that only its program drives.
    pub thread: Option<Arc<ProgressThread>>,
}

impl Services {
    pub fn get(has_thread: bool) -> io::Result<Self> {
        members::watch_forks();
        tautline_transport::gate::prepare();
        Ok(Self {
            exit: ExitSignal::get()?,
            thread: has_thread.then(ProgressThread::get).transpose()?,
        })
    }
}

/// An endpoint's place among the process's. A forked child must not [leave](Self::leave).
pub(crate) struct Membership {
    pub token: u64,
    services: ManuallyDrop<Services>,
}

impl Membership {
    pub fn new(member: Arc<dyn Member>, services: Services) -> Self {
        Self {
            token: members::lock().all.insert(member) as u64,
            services: ManuallyDrop::new(services),
        }
    }

    pub fn leave(self) {
        let member = members::lock().all.try_remove(self.token as usize);
        drop((member, ManuallyDrop::into_inner(self.services)));
    }
}
