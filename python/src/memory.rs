//! The bytes that an operation or a window uses.

use std::borrow::Cow;

use pyo3::prelude::*;
use tautline::RawBytes;
use tautline::cuda::DeviceBuffer;

use crate::arrays::Place;
use crate::exceptions::bad_buffer;
use crate::export::Export;
use crate::region::{Bytes, Region};

const READ_ONLY: &str = "the buffer is read-only, and this call writes to it; pass a bytearray or \
    a writable array, or register it with access=\"read\"";

pub enum Location<'a> {
    Host(RawBytes),
    Gpu(&'a DeviceBuffer),
}

pub struct Memory {
    /// Host memory needs no more than its address. It is empty if there is a region.
    plain: Export,
    pub region: Option<Region>,
}

impl Memory {
    #[inline(always)]
    pub fn none() -> Self {
        Self {
            plain: Export::empty(),
            region: None,
        }
    }

    pub fn of(object: Option<&Bound<'_, PyAny>>, is_written: bool) -> PyResult<Self> {
        let mut memory = Self::none();
        memory.hold(object, is_written).map(|()| memory)
    }

    /// Fills an empty one. A message needs no buffer if it is empty.
    #[inline]
    pub fn hold(&mut self, object: Option<&Bound<'_, PyAny>>, is_written: bool) -> PyResult<()> {
        let Some(object) = object else {
            return Ok(());
        };
        if let Ok(region) = object.cast_exact::<Region>() {
            self.region = Some(region.get().for_use(object.py())?);
        } else {
            self.plain.hold(object)?;
            if let place @ Place::Cuda { .. } = self.plain.layout.place {
                self.as_region(object.py())?.follow(place)?;
            }
        }
        let is_writable = self
            .region
            .as_ref()
            .map_or(self.plain.layout.is_writable, Region::is_writable);
        if is_written && !is_writable && self.len() > 0 {
            return Err(bad_buffer(READ_ONLY));
        }
        Ok(())
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::none())
    }

    /// Makes it a region, unless it is one.
    pub fn as_region(&mut self, py: Python<'_>) -> PyResult<&mut Region> {
        let region = match self.region.take() {
            Some(region) => region,
            None => Region::over(py, self.take().plain)?,
        };
        Ok(self.region.insert(region))
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.region
            .as_ref()
            .map_or(self.plain.layout.len, Region::len)
    }

    #[inline(always)]
    pub fn locate(&self) -> Location<'_> {
        let (start, len) = match self.region.as_ref().map(|region| &region.bytes) {
            None => (self.plain.layout.start as *mut u8, self.plain.layout.len),
            Some(Bytes::Host(bytes)) => (bytes.as_ptr(), bytes.len()),
            Some(Bytes::Gpu(bytes)) => return Location::Gpu(bytes),
        };
        // An empty array may have no address.
        Location::Host(RawBytes::new(
            if len == 0 {
                std::ptr::dangling()
            } else {
                start
            },
            len,
        ))
    }

    /// At most `len` bytes from the start, which are copied only from a GPU.
    pub fn read(&self, len: usize) -> tautline::Result<Cow<'_, [u8]>> {
        let len = len.min(self.len());
        Ok(match self.locate() {
            // SAFETY: the memory is held.
            Location::Host(raw) => unsafe { std::slice::from_raw_parts(raw.start, len) }.into(),
            Location::Gpu(bytes) => bytes.slice(0..len).to_vec()?.into(),
        })
    }

    /// Copies as much of `bytes` as fits, and says how much that was.
    ///
    /// # Safety
    ///
    /// The memory must have been taken for writing.
    pub unsafe fn write(&self, bytes: &[u8]) -> tautline::Result<usize> {
        let len = self.len().min(bytes.len());
        match self.locate() {
            // SAFETY: the memory is held and writable.
            Location::Host(raw) => unsafe { raw.start.copy_from(bytes.as_ptr(), len) },
            Location::Gpu(into) => into.write(0, &bytes[..len])?,
        }
        Ok(len)
    }
}
