//! Reading a list of pages from one array.

use pyo3::buffer::{ElementType, PyUntypedBuffer};
use pyo3::prelude::*;
use tautline::Piece;

use crate::exceptions::invalid;

const FORMS: &str = "pages must be whole numbers in rows of (local offset, remote offset, length) \
    in bytes, or with page_size in rows of (local page, remote page)";

/// Builds the pieces, row by row.
struct Rows {
    page_size: Option<u64>,
    pieces: Vec<Piece>,
}

impl Rows {
    fn columns(&self) -> usize {
        if self.page_size.is_some() { 2 } else { 3 }
    }

    #[inline]
    fn push(&mut self, cell: impl Fn(usize) -> i64) -> PyResult<()> {
        let unit = self.page_size.unwrap_or(1);
        let scaled = |column| u64::try_from(cell(column)).ok()?.checked_mul(unit);
        let len = self.page_size.or_else(|| scaled(2));
        let (Some(local), Some(remote), Some(len)) = (scaled(0), scaled(1), len) else {
            let row = self.pieces.len();
            return Err(invalid(format!(
                "row {row} of pages has a negative or huge number"
            )));
        };
        let (local, len) = (local as usize, len as usize);
        self.pieces.push(Piece { local, remote, len });
        Ok(())
    }

    fn read<T: Copy>(&mut self, array: &PyUntypedBuffer, widen: impl Fn(T) -> i64) -> PyResult<()> {
        let (first, strides) = (array.buf_ptr().cast::<T>(), array.strides());
        // The endpoint refuses a list that is too long, and one more than it takes shows that.
        let count = array.shape()[0].min(Piece::MAX + 1);
        self.pieces.reserve_exact(count);
        (0..count as isize).try_for_each(|row| {
            self.push(|column| {
                let offset = row * strides[0] + column as isize * strides[1];
                // SAFETY: the view has this row and column, and its elements are of this size.
                widen(unsafe { first.byte_offset(offset).read_unaligned() })
            })
        })
    }
}

pub fn pieces(pages: &Bound<'_, PyAny>, page_size: Option<u64>) -> PyResult<Vec<Piece>> {
    if page_size == Some(0) {
        return Err(invalid("page_size is 0; give a page's length in bytes"));
    }
    let pieces = Vec::new();
    let mut rows = Rows { page_size, pieces };
    let Ok(array) = PyUntypedBuffer::get(pages) else {
        // A tensor gives its rows far faster as lists.
        let listed = pages.getattr_opt("tolist")?.map(|list| list.call0());
        for row in listed.transpose()?.as_ref().unwrap_or(pages).try_iter()? {
            let row = row?.extract::<Vec<i64>>().ok();
            let row = row.filter(|row| row.len() == rows.columns());
            let row = row.ok_or_else(|| invalid(FORMS))?;
            rows.push(|column| row[column])?;
        }
        return Ok(rows.pieces);
    };
    let (shape, format) = (array.shape(), array.format());
    if shape.first() == Some(&0) {
        return Ok(rows.pieces);
    }
    let foreign: &[u8] = if cfg!(target_endian = "big") {
        b"<"
    } else {
        b">!"
    };
    let fits = matches!(shape, [_, columns] if *columns == rows.columns())
        && array.suboffsets().is_none()
        && !format.to_bytes().iter().any(|code| foreign.contains(code));
    use ElementType::{SignedInteger, UnsignedInteger};
    match (ElementType::from_format(format), array.item_size()) {
        (SignedInteger { .. } | UnsignedInteger { .. }, 8) if fits => rows.read(&array, |n: i64| n),
        (SignedInteger { .. }, 4) if fits => rows.read::<i32>(&array, i64::from),
        (UnsignedInteger { .. }, 4) if fits => rows.read::<u32>(&array, i64::from),
        _ => Err(invalid(format!(
            "{FORMS}, of 32 or 64 bits; this array has shape {shape:?} and type {format:?}"
        ))),
    }?;
    Ok(rows.pieces)
}
