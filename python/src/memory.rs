//! The bytes that an operation or a window uses.

use pyo3::prelude::*;
use tautline::RawBytes;

use crate::arrays::Place;
use crate::errors::bad_buffer;
use crate::export::Export;
use crate::region::Region;

const READ_ONLY: &str = "the buffer is read-only, and this call writes to it; pass a bytearray or \
    a writable array, or register it with access=\"read\"";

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
            self.region = Some(region.get().clone());
        } else {
            self.plain.hold(object)?;
            if self.plain.layout.place != Place::Host {
                self.as_region()?;
            }
        }
        let is_writable = self
            .region
            .as_ref()
            .map_or(self.plain.layout.is_writable, Region::is_writable);
        if is_written && !is_writable && self.raw().len > 0 {
            return Err(bad_buffer(READ_ONLY));
        }
        Ok(())
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::none())
    }

    /// Makes it a region, unless it is one.
    pub fn as_region(&mut self) -> PyResult<&Region> {
        let region = match self.region.take() {
            Some(region) => region,
            None => Region::over(self.take().plain)?,
        };
        Ok(self.region.insert(region))
    }

    #[inline(always)]
    pub fn raw(&self) -> RawBytes {
        let (start, len) = match &self.region {
            None => (self.plain.layout.start, self.plain.layout.len),
            Some(region) => (region.bytes.as_ptr() as usize, region.bytes.len()),
        };
        // An empty array may have no address.
        let start = if len == 0 {
            std::ptr::dangling()
        } else {
            start as *const u8
        };
        RawBytes::new(start, len)
    }

    /// A copy of at most `len` bytes from the start.
    pub fn read(&self, len: usize) -> Vec<u8> {
        let raw = self.raw();
        // SAFETY: the memory is held.
        unsafe { std::slice::from_raw_parts(raw.start, raw.len.min(len)) }.to_vec()
    }

    /// Copies as much of `bytes` as fits, and says how much that was.
    ///
    /// # Safety
    ///
    /// The memory must have been taken for writing.
    pub unsafe fn write(&self, bytes: &[u8]) -> usize {
        let raw = self.raw();
        let len = raw.len.min(bytes.len());
        // SAFETY: the memory is held and writable.
        unsafe { raw.start.copy_from(bytes.as_ptr(), len) };
        len
    }
}
