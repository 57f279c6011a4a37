//! Borrows host memory through Python's buffer protocol.
//!
//! The stable ABI has listed the protocol since 3.11, so PyO3 leaves it out for 3.10, which has it unchanged.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use unisono::{DType, Device};

use crate::array::{Array, Owner, Refusal, contiguous_len};
use crate::elements::Elements;

/// `PyBUF_RECORDS_RO`: with strides and a format, and writable or not.
const RECORDS: c_int = 0x1c;
/// `PyBUF_STRIDES`: the same without a format, of which NumPy has none for some types.
const STRIDES: c_int = 0x18;

/// `Py_buffer`.
#[repr(C)]
struct Raw {
    address: *mut c_void,
    exporter: *mut PyObject,
    bytes: isize,
    item_size: isize,
    read_only: c_int,
    dimensions: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut Raw, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut Raw);
}

/// Boxed, since it may point into itself.
pub struct View(Box<Raw>);

// SAFETY: other threads can only drop it, which attaches them to the interpreter.
unsafe impl Send for View {}
// SAFETY: a reference offers nothing.
unsafe impl Sync for View {}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and is released once.
        Python::try_attach(|_| unsafe { PyBuffer_Release(&mut *self.0) });
    }
}

/// `None` if the object lacks the protocol.
pub fn borrow(object: &Bound<PyAny>) -> Option<Result<Array, Refusal>> {
    has_protocol(object).then(|| view(object, RECORDS, elements))
}

/// Borrows items of any type, but for references to Python's objects, which mean nothing in another process.
pub fn borrow_opaque(object: &Bound<PyAny>) -> Option<Result<Array, Refusal>> {
    has_protocol(object).then(|| {
        if let Some(dtype) = object.getattr_opt("dtype")? {
            let (name, has_objects) = (dtype.to_string(), dtype.getattr("hasobject")?.is_truthy()?);
            return view(object, STRIDES, |_, size| (!has_objects).then(|| Elements::opaque(&name, size)));
        }
        view(object, RECORDS, |format, size| {
            // The names of fields stand between colons.
            let has_objects =
                format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'));
            (!has_objects).then(|| Elements::opaque(&String::from_utf8_lossy(format), size))
        })
    })
}

fn has_protocol(object: &Bound<PyAny>) -> bool {
    // SAFETY: the object is alive, and the thread is attached.
    unsafe { PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// `elements` gets the format and the size of an item.
fn view(
    object: &Bound<PyAny>,
    flags: c_int,
    elements: impl FnOnce(&[u8], usize) -> Option<Elements>,
) -> Result<Array, Refusal> {
    let mut raw = Box::new(MaybeUninit::<Raw>::zeroed());
    // SAFETY: the object is alive, the thread is attached, and zeros are valid for the view's fields.
    let view = unsafe {
        if PyObject_GetBuffer(object.as_ptr(), raw.as_mut_ptr(), flags) != 0 {
            return Err(PyErr::fetch(object.py()).into());
        }
        View(raw.assume_init())
    };
    let raw = &*view.0;
    // SAFETY: a format is null or a C string.
    let format = if raw.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(raw.format) } };
    let Some(elements) = elements(format.to_bytes(), raw.item_size as usize) else {
        let dtype = object.getattr("dtype").map(|dtype| dtype.to_string());
        return Err(Refusal::Elements(dtype.unwrap_or_else(|_| format!("the format {format:?}"))));
    };
    // SAFETY: the shape has an entry for each dimension, and so have the strides unless they are null.
    let dimension = |at| unsafe {
        (*raw.shape.add(at) as i64, (!raw.strides.is_null()).then(|| *raw.strides.add(at) as i64))
    };
    Ok(Array {
        address: raw.address as usize,
        len: contiguous_len((0..raw.dimensions as usize).map(dimension), raw.item_size as i64)?,
        elements,
        device: Device::Host,
        stream: Default::default(),
        is_writable: raw.read_only == 0,
        is_output: false,
        view: None,
        _owner: Owner::Buffer(view),
    })
}

/// Reads a format of the module `struct`.
fn elements(format: &[u8], size: usize) -> Option<Elements> {
    let code = match format {
        [b'@' | b'=' | b'<', code @ ..] | code => code,
    };
    let elements = match code {
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Elements::integer(true, size)?,
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Elements::integer(false, size)?,
        b"e" => Elements::Plain(DType::F16),
        b"f" => Elements::Plain(DType::F32),
        b"d" => Elements::Plain(DType::F64),
        b"Zf" | b"F" => Elements::Complex(DType::F32),
        b"Zd" | b"D" => Elements::Complex(DType::F64),
        b"?" => Elements::Bool,
        _ => return None,
    };
    (elements.size() == size).then_some(elements)
}
