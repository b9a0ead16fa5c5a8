//! The sources of long messages, which stay open to peers' reads from one message to the next.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use tautline_hw::shared::SourceBuf;

use super::cache::Cache;
use crate::{Mr, RemoteKey};

/// Tells these handles from a [`Table`](super::Table)'s.
const MARK: usize = 1 << (usize::BITS - 1);

/// For a link that must register memory anew to open it to peers. Dropping a `Permit` closes it.
#[derive(Debug)]
pub struct Sources<Permit> {
    /// Each message's permit, until another message's end has closed that.
    messages: Slab<Option<Arc<(Permit, RemoteKey)>>>,
    cache: Cache<(Permit, RemoteKey)>,
}

impl<Permit> Default for Sources<Permit> {
    fn default() -> Self {
        Self {
            messages: Slab::new(),
            cache: Cache::new(),
        }
    }
}

impl<Permit> Sources<Permit> {
    /// Opens `memory` for one message, by `register` unless it is open still. That must pin it for
    /// writing, so that the pages are this process's own. Its key's `address` is moved on for a
    /// message that starts further in. `None` if it cannot be kept open.
    pub fn open(
        &mut self,
        memory: SourceBuf<'_>,
        mut register: impl FnMut() -> Option<(Permit, RemoteKey)>,
    ) -> Option<Mr> {
        let start = memory.as_ptr().addr() as u64;
        let moved = |remote: RemoteKey, by: u64| RemoteKey {
            address: remote.address.wrapping_add(by),
            ..remote
        };
        let source = self.cache.get(memory, || {
            register().map(|(permit, remote)| (permit, moved(remote, start.wrapping_neg())))
        })?;
        Some(Mr {
            link: 0,
            remote: moved(source.1, start),
            handle: self.messages.insert(Some(source)) | MARK,
        })
    }

    /// Ends a message, unless `mr` is not from [`open`](Self::open). If its receiver may still read,
    /// the memory is closed, and other messages from it go by frames.
    pub fn close(&mut self, mr: &Mr, is_idle: bool) {
        if let Some(Some(source)) = self.messages.try_remove(mr.handle ^ MARK)
            && !is_idle
        {
            self.cache.remove(&source);
            for (_, other) in &mut self.messages {
                other.take_if(|other| Arc::ptr_eq(other, &source));
            }
        }
    }

    /// Closes those that no message is using. False if there were none.
    pub fn close_idle(&mut self) -> bool {
        self.cache.drop_idle()
    }

    /// Closes those that are gone or long unused. Call it now and then.
    pub fn tidy(&mut self, now: Duration) {
        self.cache.tidy(now);
    }
}
