//! Holding a Python object's memory in place.

use std::ffi::CStr;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::arrays::{self, Layout, NOT_CONTIGUOUS, Place};
use crate::exceptions::bad_buffer;

const HOLDS_OBJECTS: &str =
    "the array holds Python objects, whose bytes are only pointers; pickle them";

/// While it lives, the object cannot free or move its bytes. Dropping it takes the GIL and may run
/// any Python code, so no lock may be held then.
pub struct Export {
    pub layout: Layout,
    /// Its `obj` is null unless it is filled.
    view: ffi::Py_buffer,
    /// What keeps an array that has no buffer protocol.
    pub keeper: Option<Py<PyAny>>,
    pub gpu_array: Option<Py<PyAny>>,
}

// SAFETY: the view is touched only by threads that are attached to the interpreter.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    #[inline(always)]
    pub fn empty() -> Self {
        let layout = Layout {
            start: 0,
            len: 0,
            is_writable: true,
            place: Place::Host,
        };
        Self {
            layout,
            view: ffi::Py_buffer::new(),
            keeper: None,
            gpu_array: None,
        }
    }

    /// Fills an empty one. It works in place, as moving the view would take as long as a short send.
    #[inline]
    pub fn hold(&mut self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        // SAFETY: the thread is attached. The view may move, as its shape is never read.
        let mut get = |flags| unsafe {
            ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut self.view, flags) == 0
        };
        // SAFETY: the thread is attached.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
            return self.hold_array(object);
        }
        if !get(ffi::PyBUF_ND | ffi::PyBUF_FORMAT) {
            // Types such as bfloat16 have no format.
            drop(PyErr::fetch(object.py()));
            if !get(ffi::PyBUF_SIMPLE) {
                explain(object, PyErr::fetch(object.py()))?;
                return self.hold_array(object);
            }
            // NumPy's strings have none either, nor has a structure with a time beside an object.
            let dtype = object.getattr_opt("dtype")?;
            let has_objects = dtype.map(|it| it.getattr_opt("hasobject")).transpose()?;
            if has_objects
                .flatten()
                .map_or(Ok(false), |it| it.is_truthy())?
            {
                return Err(bad_buffer(HOLDS_OBJECTS));
            }
        }
        let (layout, view) = (&mut self.layout, &self.view);
        (layout.start, layout.len) = (view.buf as usize, view.len as usize);
        layout.is_writable = view.readonly == 0;
        let may_hold_pointers =
            view.itemsize as usize >= size_of::<usize>() && !view.format.is_null();
        // SAFETY: a format is a C string that lives as long as its view.
        if may_hold_pointers && names_objects(unsafe { CStr::from_ptr(view.format) }) {
            return Err(bad_buffer(HOLDS_OBJECTS));
        }
        Ok(())
    }

    #[inline(never)]
    fn hold_array(&mut self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        let (layout, keeper) = arrays::describe(object)?;
        (self.layout, self.view, self.keeper) =
            (layout, ffi::Py_buffer::new(), Some(keeper.unbind()));
        self.gpu_array = (layout.place != Place::Host).then(|| object.clone().unbind());
        Ok(())
    }
}

/// The names of a structure's fields stand between colons.
#[inline]
fn names_objects(format: &CStr) -> bool {
    let mut is_name = false;
    format.to_bytes().iter().any(|&code| {
        is_name ^= code == b':';
        code == b'O' && !is_name
    })
}

/// Says why an object refused to give its bytes, unless it has another way to give them.
#[cold]
fn explain(object: &Bound<'_, PyAny>, refusal: PyErr) -> PyResult<()> {
    let mut strided = Export::empty();
    // SAFETY: the thread is attached, and dropping the export releases the view.
    if unsafe {
        ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut strided.view, ffi::PyBUF_STRIDES)
    } == 0
    {
        return Err(bad_buffer(NOT_CONTIGUOUS));
    }
    drop(PyErr::fetch(object.py()));
    match object.hasattr("__dlpack__")? || object.hasattr("__cuda_array_interface__")? {
        true => Ok(()),
        false => Err(refusal),
    }
}

impl Drop for Export {
    #[inline]
    fn drop(&mut self) {
        if self.view.obj.is_null() && self.keeper.is_none() {
            return;
        }
        // Once the interpreter has ended, there is nothing left to release.
        Python::try_attach(|_| {
            // SAFETY: the view is released once, which does nothing to one that was not filled.
            unsafe { ffi::PyBuffer_Release(&raw mut self.view) };
            (self.keeper, self.gpu_array) = (None, None);
        });
    }
}
