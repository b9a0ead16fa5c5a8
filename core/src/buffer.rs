//! Buffers that an endpoint owns while an operation is in flight.

use std::sync::Arc;

use bytes::Bytes;

use crate::SharedBuffer;

/// Memory handed to a posted operation, which its completion hands back.
///
/// The set is closed: each kind keeps its bytes on the heap, where moving it does not move them,
/// and leaking it frees nothing. An operation uses a vector's length and never changes it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Buffer {
    /// No bytes. Operations on borrowed memory hand this back.
    #[default]
    Empty,
    /// Ordinary memory.
    Vec(Vec<u8>),
    /// Several pieces, taken as one run of bytes.
    Pieces(Vec<Vec<u8>>),
    /// A slice of a region.
    Shared(SharedBuffer),
    /// Bytes that others may be reading. A send or a put takes them as they are. Any other operation
    /// leaves them alone, and works on a vector that it copies them to and hands back.
    Bytes(Bytes),
    /// As [`Buffer::Bytes`].
    Arc(Arc<[u8]>),
    /// A slice of GPU memory.
    #[cfg(feature = "cuda")]
    Device(crate::cuda::DeviceBuffer),
}

impl Buffer {
    /// The bytes as one vector. It copies only if the buffer was not one already.
    ///
    /// # Panics
    ///
    /// If they are on a GPU that has failed.
    #[must_use]
    #[inline]
    pub fn into_vec(self) -> Vec<u8> {
        match self {
            Buffer::Vec(bytes) => bytes,
            other => other.convert(),
        }
    }

    #[inline(never)]
    fn convert(self) -> Vec<u8> {
        match self {
            Buffer::Empty => Vec::new(),
            Buffer::Vec(bytes) => bytes,
            Buffer::Pieces(pieces) => pieces.concat(),
            Buffer::Shared(shared) => shared.to_vec(),
            Buffer::Bytes(bytes) => bytes.into(),
            Buffer::Arc(bytes) => bytes.to_vec(),
            #[cfg(feature = "cuda")]
            Buffer::Device(device) => device.to_vec().expect("the GPU works"),
        }
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Buffer::Vec(bytes)
    }
}

impl From<Vec<Vec<u8>>> for Buffer {
    fn from(pieces: Vec<Vec<u8>>) -> Self {
        Buffer::Pieces(pieces)
    }
}

impl From<Bytes> for Buffer {
    #[inline]
    fn from(bytes: Bytes) -> Self {
        Buffer::Bytes(bytes)
    }
}

impl From<Arc<[u8]>> for Buffer {
    #[inline]
    fn from(bytes: Arc<[u8]>) -> Self {
        Buffer::Arc(bytes)
    }
}

impl From<SharedBuffer> for Buffer {
    #[inline]
    fn from(shared: SharedBuffer) -> Self {
        Buffer::Shared(shared)
    }
}

#[cfg(feature = "cuda")]
impl From<crate::cuda::DeviceBuffer> for Buffer {
    fn from(device: crate::cuda::DeviceBuffer) -> Self {
        Buffer::Device(device)
    }
}
