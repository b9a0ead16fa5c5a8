//! The bytes that an operation or a window uses.

use pyo3::prelude::*;
use tautline::RawBytes;

use crate::arrays::Place;
use crate::errors::bad_buffer;
use crate::export::Export;
use crate::region::Region;

const READ_ONLY: &str = "the buffer is read-only, and this call writes to it; pass a bytearray or \
    a writable array, or register it with access=\"read\"";

pub enum Memory {
    None,
    /// Host memory, which needs no more than its address.
    Plain(Export),
    Region(Region),
}

impl Memory {
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, is_written: bool) -> PyResult<Self> {
        let memory = if let Ok(region) = object.cast_exact::<Region>() {
            Self::Region(region.get().clone())
        } else if let Some(export) = Export::of_buffer(object)? {
            Self::Plain(export)
        } else {
            match Export::of_array(object)? {
                export if export.layout.place == Place::Host => Self::Plain(export),
                export => Self::Region(Region::over(export)?),
            }
        };
        let is_writable = match &memory {
            Self::None => true,
            Self::Plain(export) => export.layout.is_writable,
            Self::Region(region) => region.is_writable(),
        };
        if is_written && !is_writable && memory.raw().len > 0 {
            return Err(bad_buffer(READ_ONLY));
        }
        Ok(memory)
    }

    /// A message needs no buffer if it is empty.
    #[inline]
    pub fn of_optional(object: Option<&Bound<'_, PyAny>>, is_written: bool) -> PyResult<Self> {
        object.map_or(Ok(Self::None), |object| Self::of(object, is_written))
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::None)
    }

    pub fn into_region(self) -> PyResult<Region> {
        match self {
            Self::None => Err(bad_buffer("this call needs a buffer, and got None")),
            Self::Plain(export) => Region::over(export),
            Self::Region(region) => Ok(region),
        }
    }

    #[inline]
    pub fn raw(&self) -> RawBytes {
        let (start, len) = match self {
            Self::None => (0, 0),
            Self::Plain(export) => (export.layout.start, export.layout.len),
            Self::Region(region) => (region.bytes.as_ptr() as usize, region.bytes.len()),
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
