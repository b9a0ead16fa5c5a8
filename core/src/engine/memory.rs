//! The memory of operations and windows, with its lifetime taken on trust.
//!
//! This is the one place where a borrow is erased. Whoever makes a [`View`] keeps the memory valid
//! until the operation has been collected or abandoned, or the window revoked.

use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::{Access, Mr, OneSided, PeerId, RemoteKey, Started, Transport};

#[cfg(feature = "cuda")]
use super::gpu::memory::OnDevice;
use crate::Buffer;

/// Room for this many pieces stays with an operation's entry.
const KEPT_PIECES: usize = 64;

/// A run of bytes that outlives its use by the engine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View(DestBuf<'static>);

// SAFETY: the promise made for a view does not depend on the thread that drives the endpoint.
unsafe impl Send for View {}

impl View {
    pub const EMPTY: View = View(DestBuf::EMPTY);

    /// # Safety
    ///
    /// The bytes must stay readable while the engine holds the view, and writable too unless it is
    /// given to a send, a put or a read-only window. The engine writes to no other view.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        // SAFETY: passed on to the caller.
        Self(unsafe { DestBuf::from_raw(start.cast_mut(), len) })
    }

    #[inline(always)]
    pub(super) fn dest_buf(self) -> DestBuf<'static> {
        self.0
    }

    pub(super) fn register_mr(
        self,
        link: &mut impl Transport,
        to: PeerId,
        access: Access,
    ) -> Option<Mr> {
        // SAFETY: the engine deregisters the MR before it lets go of the view.
        unsafe { link.register_mr(to, self.0, access) }
    }

    pub(super) fn register_source(self, link: &mut impl Transport, to: PeerId) -> Option<Mr> {
        // SAFETY: as above.
        unsafe { link.register_source(to, self.0) }
    }
}

/// Starts an operation whose memory is part of a [`View`] that its owner holds on to while
/// `in_flight` says so.
#[inline(always)]
pub(super) fn start_one_sided(
    link: &mut impl Transport,
    (peer, remote, offset): (PeerId, RemoteKey, u64),
    operation: OneSided<'static>,
    token: u64,
) -> Started {
    // SAFETY: an operation with a copy in flight ends only on its report or the peer's disconnect.
    unsafe { link.one_sided(&peer, remote, offset, operation, token) }
}

/// What a caller gives an operation.
pub(crate) enum Lent<'a> {
    One(View),
    Pieces(&'a mut dyn Iterator<Item = View>),
    Owned(Buffer),
}

impl Lent<'_> {
    /// All the bytes, if they are in one piece of host memory. Moving the buffer does not move them.
    #[inline(always)]
    pub(super) fn whole(&mut self) -> Option<View> {
        match self {
            Lent::One(view) => Some(*view),
            Lent::Owned(Buffer::Vec(bytes)) => {
                // SAFETY: as in `Memory::set`, which the buffer goes on to.
                Some(unsafe { View::new(bytes.as_mut_ptr(), bytes.len()) })
            }
            // SAFETY: as above.
            Lent::Owned(Buffer::Shared(it)) => Some(unsafe { View::new(it.as_ptr(), it.len()) }),
            _ => None,
        }
    }
}

/// An operation's bytes, in one piece or several.
#[derive(Debug)]
#[repr(C)]
pub(super) struct Memory {
    /// The only piece. With several it is empty.
    whole: View,
    len: usize,
    /// Each piece, with the offset of its end.
    pieces: Vec<(View, usize)>,
    /// The piece that was asked for last.
    recent: std::cell::Cell<usize>,
    /// With this, the pieces hold only the bytes that have landed in host memory.
    #[cfg(feature = "cuda")]
    pub device: Option<Box<OnDevice>>,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            whole: View::EMPTY,
            len: 0,
            pieces: Vec::new(),
            recent: Default::default(),
            #[cfg(feature = "cuda")]
            device: None,
        }
    }
}

impl Memory {
    /// Points at what was lent. An owned buffer goes to `keep`, and must stay there untouched.
    /// `only_reads` is for a send or a put.
    #[inline(always)]
    pub fn set(&mut self, lent: Lent<'_>, keep: &mut Buffer, only_reads: bool) {
        // SAFETY: the bytes are on the heap, and the operation owns them for as long as the views.
        let own = |bytes: &mut Vec<u8>| unsafe { View::new(bytes.as_mut_ptr(), bytes.len()) };
        let whole = match lent {
            Lent::One(view) => view,
            Lent::Pieces(pieces) => return self.set_pieces(pieces),
            // The usual case, which then needs no call to drop what `keep` had.
            Lent::Owned(Buffer::Vec(mut bytes)) if matches!(keep, Buffer::Empty) => {
                let view = own(&mut bytes);
                std::mem::forget(std::mem::replace(keep, Buffer::Vec(bytes)));
                view
            }
            Lent::Owned(buffer) => {
                *keep = match buffer {
                    Buffer::Bytes(_) | Buffer::Arc(_) if !only_reads => buffer.into_vec().into(),
                    _ => buffer,
                };
                match keep {
                    Buffer::Empty => View::EMPTY,
                    Buffer::Vec(bytes) => own(bytes),
                    Buffer::Pieces(pieces) => {
                        return self.set_pieces(&mut pieces.iter_mut().map(own));
                    }
                    // SAFETY: as above; the handle keeps the pages mapped.
                    Buffer::Shared(shared) => unsafe { View::new(shared.as_ptr(), shared.len()) },
                    // SAFETY: as above, and the operation only reads them.
                    Buffer::Bytes(bytes) => unsafe { View::new(bytes.as_ptr(), bytes.len()) },
                    // SAFETY: as above.
                    Buffer::Arc(bytes) => unsafe { View::new(bytes.as_ptr(), bytes.len()) },
                    #[cfg(feature = "cuda")]
                    Buffer::Device(buffer) => return self.set_device(buffer),
                }
            }
        };
        (self.whole, self.len) = (whole, whole.0.len());
    }

    fn set_pieces(&mut self, pieces: &mut dyn Iterator<Item = View>) {
        (self.whole, self.len) = (View::EMPTY, 0);
        self.pieces.clear();
        for piece in pieces {
            self.len += piece.0.len();
            self.pieces.push((piece, self.len));
        }
    }

    pub fn clear(&mut self) {
        (self.whole, self.len) = (View::EMPTY, 0);
    }

    /// Narrows it to these runs of its bytes, in this order. False if it is in several pieces
    /// already, or a run lies outside it.
    pub fn select(&mut self, runs: impl Iterator<Item = (usize, usize)>) -> bool {
        #[cfg(feature = "cuda")]
        if let Some(device) = &mut self.device {
            return device.select(runs).map(|len| self.len = len).is_some();
        }
        let (all, mut fit) = (self.unbroken(), self.whole().is_some());
        let mut views = runs.map_while(|(start, len)| {
            let run = all.range(start, len);
            fit &= run.is_some();
            run.map(View)
        });
        self.set_pieces(&mut views);
        fit
    }

    /// Gives back the room that a long list of pieces took.
    pub fn shrink(&mut self) {
        if self.pieces.capacity() > KEPT_PIECES {
            self.pieces = Vec::new();
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// All the bytes, if they are in one piece.
    #[inline(always)]
    pub fn whole(&self) -> Option<View> {
        (self.whole.0.len() == self.len).then_some(self.whole)
    }

    /// All the bytes if they are in one piece, and else none.
    #[inline(always)]
    pub fn unbroken(&self) -> DestBuf<'static> {
        self.whole.0
    }

    /// From `offset` to the end of its piece. It is empty past the end.
    #[inline]
    pub fn at(&self, offset: usize) -> DestBuf<'static> {
        if let Some(whole) = self.whole() {
            return whole.0.skip(offset);
        }
        let holds = |&index: &usize| {
            self.pieces
                .get(index)
                .is_some_and(|(piece, end)| (end - piece.0.len()..*end).contains(&offset))
        };
        let near = [self.recent.get(), self.recent.get() + 1]
            .into_iter()
            .find(holds);
        self.recent
            .set(near.unwrap_or_else(|| self.pieces.partition_point(|(_, end)| *end <= offset)));
        let piece = self.pieces.get(self.recent.get());
        piece.map_or(DestBuf::EMPTY, |(View(piece), end)| {
            piece.skip(piece.len() - (end - offset))
        })
    }

    /// Copies as much of `bytes` as fits to `offset`.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, bytes: SourceBuf<'_>) {
        match self.whole() {
            Some(whole) => drop(whole.0.skip(offset).copy_from(bytes)),
            None => self.scatter(offset, bytes),
        }
    }

    #[cold]
    fn scatter(&mut self, mut offset: usize, mut bytes: SourceBuf<'_>) {
        #[cfg(feature = "cuda")]
        self.land(offset + bytes.len());
        while let copied @ 1.. = self.at(offset).copy_from(bytes) {
            offset += copied;
            bytes = bytes.skip(copied);
        }
    }

    /// Copies the first bytes, as many as fit.
    pub fn copy_to(&self, into: DestBuf<'_>) {
        let mut offset = 0;
        while let copied @ 1.. = into.skip(offset).copy_from(self.at(offset).as_source()) {
            offset += copied;
        }
    }

    /// Appends the first `len` bytes to a vector.
    pub fn gather(&self, len: usize, into: &mut Vec<u8>) {
        let mut offset = 0;
        while offset < len.min(self.len) {
            let piece = self.at(offset).take(len - offset);
            piece.as_source().append_to(into);
            offset += piece.len();
        }
    }
}

#[cfg(feature = "cuda")]
impl View {
    /// Addresses that only a link which [reaches GPUs](tautline_transport::Route::reaches_gpu) may be
    /// given, by whoever holds on to the buffer.
    pub(super) fn on_device(buffer: &crate::cuda::DeviceBuffer) -> Self {
        let start = std::ptr::without_provenance(buffer.address() as usize);
        // SAFETY: as just said. No processor touches them.
        unsafe { Self::new(start, buffer.len()) }
    }
}

#[cfg(feature = "cuda")]
impl Memory {
    #[cold]
    fn set_device(&mut self, buffer: &crate::cuda::DeviceBuffer) {
        self.set_pieces(&mut std::iter::empty());
        self.len = buffer.len();
        self.device = (self.len > 0).then(|| OnDevice::new(buffer));
    }

    /// Gives the first `len` bytes of GPU memory a place on the host, unless they have one.
    pub fn land(&mut self, len: usize) {
        let len = len.min(self.len);
        if let Some(device) = self.device.as_mut().filter(|it| it.landing.len() < len) {
            device.landing.resize(len, 0);
            self.pieces.clear();
            // SAFETY: the vector is left alone until the piece has been taken away again.
            let piece = unsafe { View::new(device.landing.as_mut_ptr(), len) };
            self.pieces.push((piece, len));
        }
    }

    pub fn discard_landing(&mut self) {
        if let Some(device) = &mut self.device {
            self.pieces.clear();
            device.landing.clear();
        }
    }

    pub fn leave_device(&mut self) {
        self.discard_landing();
        self.device = None;
    }

    /// Whether it is on a GPU, and its send or request has yet to be readied for that.
    #[inline(always)]
    pub fn is_unprepared(&self) -> bool {
        self.device.as_ref().is_some_and(|it| !it.is_prepared)
    }

    /// As [`Memory::at`], for a link that [reaches GPUs](View::on_device).
    pub fn on_device_at(&self, position: usize) -> Option<DestBuf<'static>> {
        let device = self.device.as_ref()?;
        let (offset, len) = device.locate(position);
        View::on_device(&device.buffer)
            .0
            .range(offset as usize, len)
    }
}
