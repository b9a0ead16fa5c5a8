//! Memory that is registered once, and its parts.

use std::ffi::c_int;
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PySlice;
use tautline::SharedBuffer;

use crate::arrays::Place;
use crate::errors::{bad_buffer, invalid};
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

#[pyclass(module = "tautline", frozen)]
#[derive(Clone)]
pub struct Region {
    /// It goes before the export. Whoever gives the endpoint a clone must keep the region too.
    pub bytes: SharedBuffer,
    export: Option<Arc<Export>>,
}

impl From<SharedBuffer> for Region {
    fn from(bytes: SharedBuffer) -> Self {
        let export = None;
        Self { bytes, export }
    }
}

impl Region {
    pub fn over(export: Export) -> PyResult<Self> {
        let layout = export.layout;
        let bytes = match layout.place {
            Place::Host => tautline::Region::new(Span(layout.start, layout.len)).clone(),
            Place::Cuda { .. } => {
                return Err(bad_buffer("the array is on a GPU; copy it to the host"));
            }
        };
        let export = Some(Arc::new(export));
        Ok(Self { bytes, export })
    }

    pub fn is_writable(&self) -> bool {
        self.export.as_ref().is_none_or(|it| it.layout.is_writable)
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
        Self::over(export)
    }

    fn __len__(&self) -> usize {
        self.bytes.len()
    }

    fn __getitem__(&self, part: &Bound<'_, PySlice>) -> PyResult<Self> {
        let part = part.indices(self.bytes.len() as isize)?;
        if part.step != 1 {
            return Err(invalid(
                "a part of a region has no step; use pages= for that",
            ));
        }
        let start = part.start as usize;
        Ok(Self {
            bytes: self.bytes.slice(start..start + part.slicelength),
            export: self.export.clone(),
        })
    }

    fn __repr__(&self) -> String {
        format!("<tautline.Region of {} bytes>", self.bytes.len())
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let region = this.get();
        let (start, len) = (region.bytes.as_ptr().cast(), region.bytes.len() as isize);
        let read_only = c_int::from(!region.is_writable());
        // SAFETY: Python gives a view to fill, which keeps the region and so the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, read_only, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
