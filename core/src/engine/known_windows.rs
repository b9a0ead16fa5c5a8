//! The windows of one peer that the link can reach directly.
#![forbid(unsafe_code)]

use foldhash::HashMap;
use tautline_transport::{Access, RemoteKey};

use super::ops::Task;

/// One more starts afresh.
const MAX_KNOWN: usize = 1 << 17;

#[derive(Clone, Copy, Debug)]
pub(super) struct KnownWindow {
    pub remote: RemoteKey,
    pub len: u64,
    pub access: Access,
}

impl KnownWindow {
    /// Whether it takes an operation of `len` bytes that ends at `end`. Anything doubtful goes by
    /// frames, so that the target can say what is wrong with it.
    #[inline(always)]
    pub fn admits(&self, task: Task, len: usize, end: Option<u64>) -> bool {
        let Some(end) = end.filter(|end| len > 0 && *end <= self.len) else {
            return false;
        };
        self.access.allows(match task {
            Task::Put => Access::Write,
            Task::Get => Access::Read,
            Task::Atomic(_, width) if end.is_multiple_of(width as u64) => Access::ReadWrite,
            _ => return false,
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct KnownWindows {
    all: HashMap<u64, KnownWindow>,
    /// The last key that was looked up, and what it gave.
    recent: (u64, Option<KnownWindow>),
}

impl KnownWindows {
    #[inline(always)]
    pub fn get(&mut self, key: u64) -> Option<&KnownWindow> {
        if self.recent.0 != key {
            self.look_up(key);
        }
        self.recent.1.as_ref()
    }

    #[cold]
    #[inline(never)]
    fn look_up(&mut self, key: u64) {
        self.recent = (key, self.all.get(&key).copied());
    }

    pub fn insert(&mut self, key: u64, window: KnownWindow) {
        if self.all.len() == MAX_KNOWN {
            self.all.clear();
        }
        self.all.insert(key, window);
        self.recent = (key, Some(window));
    }

    pub fn remove(&mut self, key: u64) {
        self.all.remove(&key);
        self.recent = (key, None);
    }
}
