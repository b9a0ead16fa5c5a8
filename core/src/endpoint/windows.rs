//! Library memory, windows onto it, and one-sided operations on other endpoints' windows.

use tautline_transport::{Access, Atomic, Transport};

use super::messages::{lend, lend_mut};
use super::worker::Worker;
use super::{Endpoint, PARTLY_SERVED, Route};
use crate::engine::{Lent, OpId, STALE_TICKET, Task, View};
use crate::{Caps, Denial, Error, Integer, Label, Peer, Piece, Result, SharedBuffer};

const REQUESTS_PER_POLL: u64 = 128;

/// The name of a window, and the permission to use it. Send it to peers as a `u64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl From<u64> for Key {
    fn from(bits: u64) -> Self {
        Self(bits)
    }
}

impl From<Key> for u64 {
    fn from(key: Key) -> u64 {
        key.0
    }
}

/// A place in a peer's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The window's owner.
    pub peer: Peer,
    /// The window.
    pub key: Key,
    /// How far into it, in bytes.
    pub offset: u64,
}

impl Target {
    /// The start of a peer's window.
    pub fn new(peer: Peer, key: impl Into<Key>) -> Self {
        let (key, offset) = (key.into(), 0);
        Self { peer, key, offset }
    }

    /// The place `offset` bytes from the start of the same window.
    #[must_use]
    pub fn at(self, offset: u64) -> Self {
        Self { offset, ..self }
    }
}

impl<T: Transport> Endpoint<T> {
    /// Zeroed memory that peers on this host map, so that they copy long messages to or from it once
    /// and work on its windows by themselves. Every endpoint of the process can use it.
    ///
    /// It starts on a page if it is at least that long, and on a cache line if not. Up to 128 KiB it
    /// is carved from a larger mapping, and what is freed is used again.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if there is not that much memory.
    pub fn alloc(&mut self, len: usize) -> Result<SharedBuffer> {
        self.enter()?;
        let block = tautline_transport::memory::Domain::get().alloc(len);
        Ok(block
            .map_err(|error| Error::os(&format!("allocating {len} bytes"), error))?
            .into())
    }

    /// Opens a buffer to every peer that is given the key, which is random.
    ///
    /// This endpoint serves a peer's first operation on the window, also between calls. Later ones
    /// need nothing of it where the [route](Endpoint::window_route) is direct.
    ///
    /// ```
    /// use tautline::{Access, Config, Target};
    ///
    /// let mut endpoint = Config::new().providers("shm").open()?;
    /// let memory = endpoint.alloc(4096)?;
    /// let key = endpoint.register(&memory, Access::ReadWrite);
    ///
    /// // Usually another endpoint, which has been sent `u64::from(key)`.
    /// let owner = endpoint.peer(&endpoint.address())?;
    /// endpoint.put(Target::new(owner, key).at(8), b"hello")?;
    /// assert_eq!(&memory.to_vec()[8..13], b"hello");
    /// # Ok::<(), tautline::Error>(())
    /// ```
    pub fn register(&mut self, buffer: &SharedBuffer, access: Access) -> Key {
        // SAFETY: the window keeps a handle, and so the pages, for as long as the view.
        let view = unsafe { View::new(buffer.as_ptr(), buffer.len()) };
        loop {
            let key = tautline_transport::random();
            let open = |worker: &mut Worker<T>| {
                worker.open_window(key, view, access, Some(buffer.clone()))
            };
            if self.enter().map_or(true, |mut worker| open(&mut worker)) {
                return Key(key);
            }
        }
    }

    /// Closes a window. Operations that start afterwards fail and touch nothing. False if no window
    /// has the key.
    pub fn revoke(&mut self, key: Key) -> bool {
        self.enter().is_ok_and(|mut worker| {
            let was_open = worker.engine.close_window(key.0);
            worker.presence.set_has_windows(worker.engine.has_windows());
            was_open
        })
    }

    /// As [`Endpoint::route`], for operations on one window. If they go through its owner's endpoint,
    /// `native` lacks `rma` and `atomic`, and `mode` says so. It asks the owner.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::get`].
    pub fn window_route(&mut self, window: Target) -> Result<Route> {
        match self.get(window.at(0), &mut []) {
            Err(Error::Denied(Denial::Access)) => self.put(window.at(0), &[]),
            answer => answer,
        }?;
        let mut route = self.route(window.peer)?;
        if self.enter()?.engine.reaches_directly(window) {
            route.mode = if route.mode == PARTLY_SERVED {
                ""
            } else {
                route.mode
            };
        } else {
            route.native = route.native.difference(Caps::RMA | Caps::ATOMIC);
            route.mode = "served by the window's owner";
        }
        Ok(route)
    }

    /// Writes to a peer's window, and returns when the peer can see the bytes.
    ///
    /// Operations that are in flight together may take effect in any order, except that one
    /// endpoint's atomics on one value keep theirs.
    ///
    /// # Errors
    ///
    /// [`Error::Denied`] for a bad key, range or access, [`Error::PeerGone`] or [`Error::TimedOut`].
    pub fn put(&mut self, at: Target, bytes: &[u8]) -> Result<()> {
        let mut worker = self.enter()?;
        // SAFETY: it is seen through before this returns.
        let id = worker.start_put(at, None, Lent::One(unsafe { lend(bytes) }));
        worker.see_through(id).map(drop)
    }

    /// As [`Endpoint::put`], and then sends an empty message with `label`. When the peer receives
    /// that, the bytes are in place. A put that fails sends nothing.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::put`].
    pub fn put_notify(&mut self, at: Target, bytes: &[u8], label: impl Into<Label>) -> Result<()> {
        let mut worker = self.enter()?;
        // SAFETY: it is seen through before this returns.
        let id = worker.start_put(at, Some(label.into()), Lent::One(unsafe { lend(bytes) }));
        worker.see_through(id).map(drop)
    }

    /// Fills `into` from a peer's window.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::put`].
    pub fn get(&mut self, at: Target, into: &mut [u8]) -> Result<()> {
        let mut worker = self.enter()?;
        // SAFETY: it is seen through before this returns.
        let id = worker.start_get(at, Lent::One(unsafe { lend_mut(into) }));
        worker.see_through(id).map(drop)
    }

    /// Writes [pieces](Piece) of `bytes` to a peer's window as one operation: a list, or a
    /// [stride](Piece::strided). With `notify`, one empty message follows when all are in place.
    /// Pieces that overlap in the window land in any order.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::put`], or [`Error::Invalid`] if a piece lies outside `bytes`. Nothing is
    /// written if any piece lies outside the window.
    pub fn put_pieces(
        &mut self,
        at: Target,
        bytes: &[u8],
        pieces: impl IntoIterator<Item = Piece>,
        notify: Option<Label>,
    ) -> Result<()> {
        let mut worker = self.enter()?;
        // SAFETY: it is seen through before this returns.
        let id = worker.start_pieces(
            Task::Put,
            at,
            Lent::One(unsafe { lend(bytes) }),
            pieces,
            notify,
        );
        worker.see_through(id).map(drop)
    }

    /// Fills [pieces](Piece) of `into` from a peer's window as one operation. With `notify`, one
    /// empty message tells the peer when all have been read.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::put_pieces`].
    pub fn get_pieces(
        &mut self,
        at: Target,
        into: &mut [u8],
        pieces: impl IntoIterator<Item = Piece>,
        notify: Option<Label>,
    ) -> Result<()> {
        let mut worker = self.enter()?;
        // SAFETY: it is seen through before this returns.
        let id = worker.start_pieces(
            Task::Get,
            at,
            Lent::One(unsafe { lend_mut(into) }),
            pieces,
            notify,
        );
        worker.see_through(id).map(drop)
    }

    /// Applies an operation to a `u32` or `u64` in a peer's window, in that peer's byte order, and
    /// returns the earlier value. It is atomic with every other peer's, and with
    /// [`SharedBuffer::atomic`].
    ///
    /// # Errors
    ///
    /// As [`Endpoint::put`].
    #[inline]
    pub fn atomic<I: Integer>(&mut self, at: Target, operation: Atomic<I>) -> Result<I> {
        let mut worker = self.enter()?;
        let id = worker.start_atomic(at, operation);
        worker.see_to_success(id)?;
        match worker.engine.state.ops.release(id, |_| true) {
            Some(op) => Ok(I::truncate(op.fetched())),
            None => Err(STALE_TICKET),
        }
    }
}

impl<T: Transport> Worker<T> {
    pub(super) fn open_window(
        &mut self,
        key: u64,
        view: View,
        access: Access,
        owner: Option<SharedBuffer>,
    ) -> bool {
        self.presence.set_has_windows(true);
        self.engine.open_window(key, view, access, owner)
    }

    #[inline(always)]
    fn request(
        &mut self,
        task: Task,
        at: Target,
        notify: Option<Label>,
        lent: Lent<'_>,
        pieces: Option<&[Piece]>,
    ) -> OpId {
        if let (&Lent::One(whole), None, None) = (&lent, notify, pieces) {
            // It owns nothing, and a call to drop it would keep it in memory.
            std::mem::forget(lent);
            self.pace_requests();
            return self.engine.post_whole_request(task, at, whole);
        }
        self.pace_requests();
        self.engine.post_request(task, at, notify, lent, pieces)
    }

    /// Direct operations end at once. A loop of them must still serve peers and notice exits.
    #[inline(always)]
    fn pace_requests(&mut self) {
        if self.engine.state.counters.one_sided % REQUESTS_PER_POLL == REQUESTS_PER_POLL - 1 {
            std::hint::cold_path();
            self.progress_apart();
        }
    }

    #[inline(never)]
    fn progress_apart(&mut self) {
        self.progress();
    }

    #[inline(always)]
    pub(super) fn start_put(&mut self, at: Target, notify: Option<Label>, lent: Lent<'_>) -> OpId {
        self.request(Task::Put, at, notify, lent, None)
    }

    #[inline(always)]
    pub(super) fn start_atomic<I: Integer>(&mut self, at: Target, operation: Atomic<I>) -> OpId {
        let task = Task::Atomic(operation.map(Into::into), I::WIDTH);
        self.request(task, at, None, Lent::One(View::EMPTY), None)
    }

    #[inline(always)]
    pub(super) fn start_get(&mut self, at: Target, lent: Lent<'_>) -> OpId {
        self.request(Task::Get, at, None, lent, None)
    }

    pub(super) fn start_pieces(
        &mut self,
        task: Task,
        at: Target,
        lent: Lent<'_>,
        pieces: impl IntoIterator<Item = Piece>,
        notify: Option<Label>,
    ) -> OpId {
        let pieces = Vec::from_iter(pieces.into_iter().take(Piece::MAX + 1));
        self.request(task, at, notify, lent, Some(&pieces))
    }
}
