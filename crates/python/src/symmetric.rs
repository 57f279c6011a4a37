//! The class `Symmetric`: a block of the symmetric heap, which it lends to any library through DLPack.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use unisono::{DType, shmem};

use crate::devices;
use crate::dlpack::{self, Plain, Tensor, Versioned};

/// It keeps the heap mapped for as long as some library has an array in it.
pub struct Block {
    pub array: shmem::Symmetric<u8>,
    pub device: unisono::Device,
    pub dtype: DType,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
}

/// An array that lies at the same place in every rank's heap.
///
/// `numpy.from_dlpack`, `torch.from_dlpack` and `cupy.from_dlpack` give this rank's elements without a copy. Its
/// space is reused once every rank has dropped it and its views.
#[pyclass(module = "unisono", frozen)]
pub struct Symmetric(pub Arc<Block>);

#[pymethods]
impl Symmetric {
    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::place(self.0.device).into()
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // The heap's calls are complete when they return, so no stream needs to wait.
        let _ = stream;
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("a symmetric array is lent where it is; copy the view"));
        }
        let (tensor, context) = (self.0.tensor(), Arc::into_raw(self.0.clone()) as *mut c_void);
        if max_version.is_some_and(|(major, _)| major >= dlpack::MAJOR) {
            let (version, deleter) = ([dlpack::MAJOR, 0], Some(delete::<Versioned> as _));
            capsule(py, Versioned { version, context, deleter, flags: 0, tensor })
        } else {
            capsule(py, Plain { tensor, context, deleter: Some(delete::<Plain>) })
        }
    }

    fn __repr__(&self) -> String {
        let Block { shape, dtype, device, .. } = &*self.0;
        format!("<unisono.Symmetric: {shape:?} {dtype} on {}>", devices::name(*device))
    }
}

impl Block {
    fn tensor(&self) -> Tensor {
        Tensor {
            data: self.array.address() as *mut c_void,
            device: dlpack::place(self.device),
            dimensions: self.shape.len() as i32,
            code: dlpack::code(self.dtype),
            bits: 8 * self.dtype.size() as u8,
            lanes: 1,
            shape: self.shape.as_ptr(),
            strides: self.strides.as_ptr(),
            byte_offset: 0,
        }
    }
}

/// One of DLPack's two wrappers, whose context is a reference to a block.
trait Loan {
    const CAPSULE: &CStr;
    fn context(&self) -> *mut c_void;
}

impl Loan for Plain {
    const CAPSULE: &CStr = dlpack::PLAIN_CAPSULE;
    fn context(&self) -> *mut c_void {
        self.context
    }
}

impl Loan for Versioned {
    const CAPSULE: &CStr = dlpack::VERSIONED_CAPSULE;
    fn context(&self) -> *mut c_void {
        self.context
    }
}

fn capsule<L: Loan>(py: Python<'_>, loan: L) -> PyResult<Bound<'_, PyAny>> {
    let loan = Box::into_raw(Box::new(loan)).cast();
    // SAFETY: the name is static, and the result is a new reference or null.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(loan, L::CAPSULE.as_ptr(), Some(expire::<L>)))
    }
}

/// A consumer renames the capsule, and calls [`delete`] itself.
unsafe extern "C" fn expire<L: Loan>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes a capsule that `capsule` made, which still owns its loan if it has kept its name.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, L::CAPSULE.as_ptr()) != 0 {
            delete::<L>(ffi::PyCapsule_GetPointer(capsule, L::CAPSULE.as_ptr()).cast());
        }
    }
}

unsafe extern "C" fn delete<L: Loan>(loan: *mut L) {
    // SAFETY: both were given up by `__dlpack__`, and a loan is deleted once.
    drop(unsafe { Arc::from_raw(Box::from_raw(loan).context().cast::<Block>()) });
}
