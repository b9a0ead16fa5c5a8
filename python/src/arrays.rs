//! Arrays that describe themselves by DLPack or by the CUDA array interface.

use std::ffi::c_void;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use crate::exceptions::bad_buffer;

pub const NOT_CONTIGUOUS: &str = "the buffer is not contiguous in C order; pass the whole array \
    with pages=, or a copy from numpy.ascontiguousarray() or .contiguous()";

/// CUDA's name for the legacy default stream, in both protocols and in the driver.
const DEFAULT_STREAM: usize = 1;

/// Where an array's bytes are.
#[derive(Clone, Copy)]
pub struct Layout {
    pub start: usize,
    pub len: usize,
    pub is_writable: bool,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Host,
    /// On a GPU, where work on the stream may still be using it.
    Cuda {
        stream: Option<usize>,
    },
}

/// `DLTensor` of `dlpack.h`.
#[repr(C)]
struct Tensor {
    data: usize,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: usize,
}

/// `DLManagedTensorVersioned`. The older `DLManagedTensor` starts with its tensor.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;
const PADDED: u64 = 4;

/// The number of elements, if they lie one after the other, `unit` apart.
fn count(shape: &[i64], strides: Option<&[i64]>, unit: i64) -> PyResult<usize> {
    if shape.contains(&0) {
        return Ok(0);
    }
    let mut count = 1i64;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        let is_packed = |strides: &[i64]| strides.get(axis).copied() == count.checked_mul(unit);
        if extent != 1 && !strides.is_none_or(is_packed) {
            return Err(bad_buffer(NOT_CONTIGUOUS));
        }
        let more = count.checked_mul(extent).filter(|_| extent > 0);
        count = more.ok_or_else(|| bad_buffer("the array's shape makes no sense"))?;
    }
    Ok(count as usize)
}

fn bytes(count: usize, bits: usize) -> PyResult<usize> {
    let len = count.checked_mul(bits).map(|bits| bits.div_ceil(8));
    len.ok_or_else(|| bad_buffer("the array's shape makes no sense"))
}

fn place(device_type: i32) -> PyResult<Place> {
    let stream = Some(DEFAULT_STREAM);
    match device_type {
        // Ordinary memory, and that pinned by CUDA or ROCm.
        1 | 3 | 11 => Ok(Place::Host),
        // Device memory and managed memory.
        2 | 13 => Ok(Place::Cuda { stream }),
        _ => Err(bad_buffer(format!(
            "the array is on a device of DLPack type {device_type}; move it to the host or to CUDA"
        ))),
    }
}

/// The layout, and a capsule that keeps the memory. It is never marked as used, so dropping it calls
/// the producer's deleter.
fn of_dlpack<'py>(array: &Bound<'py, PyAny>) -> PyResult<(Layout, Bound<'py, PyAny>)> {
    let py = array.py();
    let device = array.call_method0(intern!(py, "__dlpack_device__"))?;
    let place = place(device.extract::<(i32, i32)>()?.0)?;
    let (method, options) = (intern!(py, "__dlpack__"), PyDict::new(py));
    if let Place::Cuda { stream } = place {
        options.set_item("stream", stream)?;
    }
    let newer = options.copy()?;
    newer.set_item("max_version", (1, 0))?;
    let capsule = match array.call_method(method, (), Some(&newer)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            array.call_method(method, (), Some(&options))
        }
        capsule => capsule,
    }?;
    let raw = capsule.cast::<PyCapsule>()?;
    // SAFETY: a capsule of either name points at that structure, which lives as long as it does.
    let (tensor, flags) = unsafe {
        if ffi::PyCapsule_IsValid(raw.as_ptr(), c"dltensor_versioned".as_ptr()) == 1 {
            let all = raw.pointer_checked(Some(c"dltensor_versioned"))?;
            if all.cast::<u32>().read() != 1 {
                return Err(bad_buffer("the array's DLPack version is not 1"));
            }
            let all = all.cast::<Versioned>().as_ref();
            (&all.tensor, all.flags)
        } else {
            let all = raw.pointer_checked(Some(c"dltensor"))?;
            (all.cast::<Tensor>().as_ref(), 0)
        }
    };
    let axes = |first: *const i64| {
        // SAFETY: each list that is not null has an entry for every axis.
        (!first.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(first, tensor.ndim.max(0) as usize) })
    };
    let count = count(axes(tensor.shape).unwrap_or(&[]), axes(tensor.strides), 1)?;
    let least = if flags & PADDED == 0 { 1 } else { 8 };
    let bits = usize::from(tensor.bits.max(least)) * usize::from(tensor.lanes);
    let layout = Layout {
        start: tensor.data.wrapping_add(tensor.byte_offset),
        len: bytes(count, bits)?,
        // What is received into a copy would never be seen.
        is_writable: flags & (READ_ONLY | COPIED) == 0,
        place,
    };
    Ok((layout, capsule))
}

fn of_cuda_interface(interface: &Bound<'_, PyAny>) -> PyResult<Layout> {
    let optional = |key| interface.get_item(key).ok().filter(|it| !it.is_none());
    if optional("mask").is_some() {
        return Err(bad_buffer("the array has a mask; pass its data instead"));
    }
    let (start, is_read_only): (usize, bool) = interface.get_item("data")?.extract()?;
    let kind: String = interface.get_item("typestr")?.extract()?;
    let size = kind.get(2..).and_then(|size| size.parse::<u32>().ok());
    let size = size.ok_or_else(|| bad_buffer(format!("the array's type {kind:?} has no size")))?;
    let shape: Vec<i64> = interface.get_item("shape")?.extract()?;
    let strides: Option<Vec<i64>> = optional("strides").map(|it| it.extract()).transpose()?;
    // Before version 3 no stream is named, and the default one is the producer's likeliest.
    let stream = match interface.get_item("stream") {
        Ok(stream) => stream.extract()?,
        Err(_) => Some(DEFAULT_STREAM),
    };
    let count = count(&shape, strides.as_deref(), size.into())?;
    Ok(Layout {
        start,
        len: bytes(count, size as usize * 8)?,
        is_writable: !is_read_only,
        place: Place::Cuda { stream },
    })
}

/// The layout of an array that has no buffer protocol, and what keeps its memory.
pub fn describe<'py>(array: &Bound<'py, PyAny>) -> PyResult<(Layout, Bound<'py, PyAny>)> {
    let py = array.py();
    if array.hasattr(intern!(py, "__dlpack__"))? {
        return of_dlpack(array);
    }
    match array.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
        Some(interface) => Ok((of_cuda_interface(&interface)?, array.clone())),
        None => Err(PyTypeError::new_err(format!(
            "{} is not a buffer; pass bytes, a bytearray, an array, a tensor or a Region",
            array.get_type().name()?
        ))),
    }
}

/// From a number, CUDA Python's protocol, or the attributes of PyTorch's and CuPy's streams.
pub fn stream_handle(stream: &Bound<'_, PyAny>) -> PyResult<usize> {
    if let Some(protocol) = stream.getattr_opt("__cuda_stream__")? {
        return protocol.call0()?.get_item(1)?.extract();
    }
    let handle = stream
        .getattr_opt("cuda_stream")?
        .or(stream.getattr_opt("ptr")?);
    handle.as_ref().unwrap_or(stream).extract()
}
