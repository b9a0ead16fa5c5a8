//! Holding a Python object's memory in place.

use std::ffi::CStr;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::arrays::{Layout, NOT_CONTIGUOUS, Place, of_cuda_interface, of_dlpack};
use crate::errors::bad_buffer;

enum Hold {
    View(ffi::Py_buffer),
    Object(Option<Py<PyAny>>),
}

/// While it lives, the object cannot free or move its bytes. Dropping it takes the GIL and may run
/// any Python code, so no lock may be held then.
pub struct Export {
    pub layout: Layout,
    hold: Hold,
}

// SAFETY: the view is touched only by `drop`, which attaches to the interpreter.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    /// `None` if the object does not give its bytes by the buffer protocol.
    #[inline]
    pub fn of_buffer(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let mut view = ffi::Py_buffer::new();
        // SAFETY: the thread is attached. The view may move, as its shape is never read.
        unsafe {
            if ffi::PyObject_CheckBuffer(object.as_ptr()) == 0 {
                return Ok(None);
            }
            let mut get =
                |flags| ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut view, flags) == 0;
            if !get(ffi::PyBUF_ND | ffi::PyBUF_FORMAT) {
                // Types such as bfloat16 have no format.
                ffi::PyErr_Clear();
                if !get(ffi::PyBUF_SIMPLE) {
                    return explain(object, PyErr::fetch(object.py())).map(|()| None);
                }
            }
        }
        // SAFETY: a format is a C string that lives as long as its view.
        let has_objects =
            !view.format.is_null() && names_objects(unsafe { CStr::from_ptr(view.format) });
        let layout = Layout {
            start: view.buf as usize,
            len: view.len as usize,
            is_writable: view.readonly == 0,
            place: Place::Host,
        };
        let export = Self {
            layout,
            hold: Hold::View(view),
        };
        if has_objects {
            return Err(bad_buffer(
                "the array holds Python objects, whose bytes are only pointers; pickle them",
            ));
        }
        Ok(Some(export))
    }

    pub fn of_array(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let (layout, keeper) = if object.hasattr(intern!(py, "__dlpack__"))? {
            of_dlpack(object)?
        } else if let Some(found) = object.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
            (of_cuda_interface(&found)?, object.clone())
        } else {
            return Err(PyTypeError::new_err(format!(
                "{} is not a buffer; pass bytes, a bytearray, an array, a tensor or a Region",
                object.get_type().name()?
            )));
        };
        let hold = Hold::Object(Some(keeper.unbind()));
        Ok(Self { layout, hold })
    }
}

/// The names of a structure's fields stand between colons.
#[inline]
fn names_objects(format: &CStr) -> bool {
    let mut codes = format.to_bytes().split(|byte| *byte == b':').step_by(2);
    codes.any(|codes| codes.contains(&b'O'))
}

/// Says why an object refused to give its bytes, unless it has another way to give them.
#[cold]
fn explain(object: &Bound<'_, PyAny>, refusal: PyErr) -> PyResult<()> {
    if PyUntypedBuffer::get(object).is_ok_and(|view| !view.is_c_contiguous()) {
        return Err(bad_buffer(NOT_CONTIGUOUS));
    }
    match object.hasattr("__dlpack__")? || object.hasattr("__cuda_array_interface__")? {
        true => Ok(()),
        false => Err(refusal),
    }
}

impl Drop for Export {
    #[inline]
    fn drop(&mut self) {
        // Once the interpreter has ended, there is nothing left to release.
        Python::try_attach(|_| match &mut self.hold {
            // SAFETY: the view was filled by its object, and is released once.
            Hold::View(view) => unsafe { ffi::PyBuffer_Release(view) },
            Hold::Object(object) => drop(object.take()),
        });
    }
}
