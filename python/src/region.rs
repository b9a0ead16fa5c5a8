//! Memory that is registered once, and its parts.

use std::ffi::c_int;
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PySlice;
use tautline::cuda::{DeviceBuffer, Stream};
use tautline::{Buffer, SharedBuffer};

use crate::arrays::{self, Layout, Place};
use crate::errors::plain;
use crate::exceptions::{bad_buffer, invalid};
use crate::export::Export;

/// Stands in for an export, which must not be dropped wherever the endpoint lets go of it.
struct Span(usize, usize);

impl AsMut<[u8]> for Span {
    fn as_mut(&mut self) -> &mut [u8] {
        if self.1 == 0 {
            return &mut [];
        }
        // SAFETY: a `Region` keeps the export for as long as any operation or window has the bytes.
        // Only their address is taken, and nothing writes to those that are read-only.
        unsafe { std::slice::from_raw_parts_mut(self.0 as *mut u8, self.1) }
    }
}

#[derive(Clone)]
pub enum Bytes {
    Host(SharedBuffer),
    Gpu(DeviceBuffer),
}

#[pyclass(module = "tautline", frozen)]
#[derive(Clone)]
pub struct Region {
    /// It goes before the export. Whoever gives the endpoint a clone must keep the region too.
    pub bytes: Bytes,
    export: Option<Arc<Export>>,
}

impl From<SharedBuffer> for Region {
    fn from(bytes: SharedBuffer) -> Self {
        let (bytes, export) = (Bytes::Host(bytes), None);
        Self { bytes, export }
    }
}

impl Region {
    pub fn over(py: Python<'_>, export: Export) -> PyResult<Self> {
        let Layout {
            start, len, place, ..
        } = export.layout;
        let bytes = match (place, &export.keeper) {
            (Place::Cuda { .. }, Some(keeper)) => {
                // A copy may outlast its window, so the buffer has a reference of its own.
                let owner = keeper.clone_ref(py);
                // SAFETY: the keeper holds the memory, and frameworks keep their contexts to the end.
                Bytes::Gpu(
                    unsafe { DeviceBuffer::from_raw(start as u64, len, owner) }
                        .map_err(bad_buffer)?,
                )
            }
            _ => Bytes::Host(tautline::Region::new(Span(start, len)).clone()),
        };
        let export = Some(Arc::new(export));
        Ok(Self { bytes, export })
    }

    pub fn is_writable(&self) -> bool {
        self.export.as_ref().is_none_or(|it| it.layout.is_writable)
    }

    pub fn len(&self) -> usize {
        match &self.bytes {
            Bytes::Host(bytes) => bytes.len(),
            Bytes::Gpu(bytes) => bytes.len(),
        }
    }

    pub fn buffer(&self) -> Buffer {
        match self.bytes.clone() {
            Bytes::Host(bytes) => bytes.into(),
            Bytes::Gpu(bytes) => bytes.into(),
        }
    }

    /// Has operations wait for the work that is now queued where `place` says.
    pub fn follow(&mut self, place: Place) -> PyResult<()> {
        if let (
            Bytes::Gpu(bytes),
            Place::Cuda {
                stream: Some(stream),
            },
        ) = (&mut self.bytes, place)
        {
            // SAFETY: the array's producer, or the program, has just named the stream.
            *bytes = bytes
                .after(unsafe { Stream::from_raw(stream) })
                .map_err(plain)?;
        }
        Ok(())
    }

    /// A handle for one operation. The producer is asked anew which stream it is working on.
    pub fn for_use(&self, py: Python<'_>) -> PyResult<Self> {
        let mut region = self.clone();
        if let Some(array) = self.export.as_ref().and_then(|it| it.gpu_array.as_ref()) {
            region.follow(arrays::describe(array.bind(py))?.0.place)?;
        }
        Ok(region)
    }
}

#[pymethods]
impl Region {
    #[new]
    fn new(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(region) = buffer.cast::<Self>() {
            return Ok(region.get().clone());
        }
        let mut export = Export::empty();
        export.hold(buffer)?;
        Self::over(buffer.py(), export)
    }

    fn after(&self, stream: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Bytes::Host(_) = self.bytes {
            return Err(invalid(
                "only GPU memory can wait for a stream; synchronize the stream instead",
            ));
        }
        let (mut region, stream) = (self.clone(), Some(arrays::stream_handle(stream)?));
        region.follow(Place::Cuda { stream }).map(|()| region)
    }

    fn __len__(&self) -> usize {
        self.len()
    }

    fn __getitem__(&self, part: &Bound<'_, PySlice>) -> PyResult<Self> {
        let part = part.indices(self.len() as isize)?;
        if part.step != 1 {
            return Err(invalid(
                "a part of a region has no step; use pages= for that",
            ));
        }
        let range = part.start as usize..part.start as usize + part.slicelength;
        let bytes = match &self.bytes {
            Bytes::Host(bytes) => Bytes::Host(bytes.slice(range)),
            Bytes::Gpu(bytes) => Bytes::Gpu(bytes.slice(range)),
        };
        let export = self.export.clone();
        Ok(Self { bytes, export })
    }

    fn __repr__(&self) -> String {
        format!("<tautline.Region of {} bytes>", self.len())
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let region = this.get();
        let Bytes::Host(bytes) = &region.bytes else {
            return Err(bad_buffer(
                "this region is on a GPU; read it through its array",
            ));
        };
        let (start, len) = (bytes.as_ptr().cast(), bytes.len() as isize);
        let read_only = c_int::from(!region.is_writable());
        // SAFETY: Python gives a view to fill, which keeps the region and so the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, read_only, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
