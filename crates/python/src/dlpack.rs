//! DLPack 1.x: its layouts and codes, and borrowing an array through it.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};
use unisono::{DType, Device};

use crate::array::{Array, Owner, Refusal, contiguous_len};
use crate::elements::Elements;

pub const PLAIN_CAPSULE: &CStr = c"dltensor";
pub const VERSIONED_CAPSULE: &CStr = c"dltensor_versioned";
pub const MAJOR: u32 = 1;

/// What is written to a copy would not reach the array.
const READ_ONLY_OR_COPIED: u64 = 1 | 2;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM: i32 = 10;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;

const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;
const FLOATS: [(DType, u8); 8] = [
    (DType::F16, 2),
    (DType::F32, 2),
    (DType::F64, 2),
    (DType::BF16, 4),
    (DType::F8E4M3, 10),
    (DType::F8E4M3Fnuz, 11),
    (DType::F8E5M2, 12),
    (DType::F8E5M2Fnuz, 13),
];

/// `DLTensor`.
#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device: [i32; 2],
    pub dimensions: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
pub struct Plain {
    pub tensor: Tensor,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Tensor,
}

/// `DLPackExchangeAPI`, with which a library lends its arrays and names its stream without running Python code.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    _previous_and_allocate: [usize; 2],
    borrow: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int,
    _wrap_and_view: [usize; 2],
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// A tensor that has been lent to this library.
pub struct Managed(NonNull<Versioned>);

// SAFETY: other threads can only drop it, which DLPack allows.
unsafe impl Send for Managed {}
// SAFETY: a reference offers nothing.
unsafe impl Sync for Managed {}

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: the tensor is still lent, and is given back once.
        unsafe { self.0.as_ref().deleter.inspect(|deleter| deleter(self.0.as_ptr())) };
    }
}

/// Takes the short cut, or gives `None` if the object's type has none.
pub fn exchange(object: &Bound<PyAny>) -> Option<Result<Array, Refusal>> {
    let table = object.get_type().getattr_opt(intern!(object.py(), "__dlpack_c_exchange_api__")).ok()??;
    let table = table.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
    // SAFETY: a capsule of this name holds a table that lives as long as the process, and starts with its version.
    let table =
        unsafe { (*table.cast::<u32>().as_ptr() == MAJOR).then(|| table.cast::<Exchange>().as_ref()) }?;
    let failure = || Refusal::Raised(PyErr::fetch(object.py()));
    let (mut lent, mut stream) = (null_mut(), null_mut());
    // SAFETY: the object is of the table's type, and the thread is attached.
    let status = unsafe { (table.borrow)(object.as_ptr(), &mut lent) };
    let Some(lent) = NonNull::new(lent).filter(|_| status == 0) else { return Some(Err(failure())) };
    // SAFETY: the tensor stays valid until its owner is dropped.
    let (Versioned { tensor, flags, .. }, owner) = (unsafe { lent.as_ref() }, Owner::Tensor(Managed(lent)));
    let [kind, number] = tensor.device;
    let is_on_gpu = device(tensor.device).is_ok_and(|device| device != Device::Host);
    // SAFETY: the device is one that the library has just named, and the output is live.
    if is_on_gpu && unsafe { (table.current_stream)(kind, number, &mut stream) } != 0 {
        return Some(Err(failure()));
    }
    Some(tensor.array(*flags, stream, owner))
}

/// Borrows through `__dlpack__`, which orders the array's pending work before the stream that the call will use.
pub fn borrow(object: &Bound<PyAny>) -> Result<Array, Refusal> {
    let (py, mut stream) = (object.py(), 0usize);
    let options = PyDict::new(py);
    let (kind, number) = object.call_method0("__dlpack_device__")?.extract()?;
    if device([kind, number])? != Device::Host {
        stream = py.import("unisono._streams")?.call_method1("current", (object,))?.extract()?;
        // For CUDA, DLPack calls the default stream 1.
        options.set_item(
            "stream",
            if stream == 0 && [CUDA, CUDA_MANAGED].contains(&kind) { 1 } else { stream },
        )?;
    }
    let recent = options.copy()?;
    recent.set_item("max_version", (MAJOR, 0))?;
    let capsule = match object.call_method("__dlpack__", (), Some(&recent)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            object.call_method("__dlpack__", (), Some(&options))
        }
        outcome => outcome,
    }?;
    let capsule = capsule.cast_into::<PyCapsule>().map_err(PyErr::from)?;
    // SAFETY: a capsule's name says what it holds, and its producer has kept to the major version that was asked
    // for. It is left unclaimed, so it gives the tensor back when it is dropped.
    let (tensor, flags) = unsafe {
        if capsule.is_valid_checked(Some(VERSIONED_CAPSULE)) {
            let lent = capsule.pointer_checked(Some(VERSIONED_CAPSULE))?.cast::<Versioned>().as_ref();
            (&lent.tensor, lent.flags)
        } else {
            (&capsule.pointer_checked(Some(PLAIN_CAPSULE))?.cast::<Plain>().as_ref().tensor, 0)
        }
    };
    tensor.array(flags, stream as *mut c_void, Owner::Capsule(capsule.into_any().unbind()))
}

impl Tensor {
    fn array(&self, flags: u64, stream: *mut c_void, _owner: Owner) -> Result<Array, Refusal> {
        let Self { code, bits, lanes, .. } = *self;
        let name = || Refusal::Elements(format!("DLPack's type {code} with {lanes} x {bits} bits"));
        // SAFETY: the shape has an entry for each dimension, and so have the strides unless they are null.
        let dimension =
            |at| unsafe { (*self.shape.add(at), (!self.strides.is_null()).then(|| *self.strides.add(at))) };
        let len = contiguous_len((0..self.dimensions as usize).map(dimension), 1)?;
        if self.data.is_null() && len > 0 {
            return Err(Refusal::NoMemory);
        }
        Ok(Array {
            address: self.data as usize + self.byte_offset as usize,
            elements: elements(code, bits, lanes).ok_or_else(name)?,
            len,
            device: device(self.device)?,
            stream: stream.into(),
            is_writable: flags & READ_ONLY_OR_COPIED == 0,
            is_output: false,
            view: None,
            _owner,
        })
    }
}

fn elements(code: u8, bits: u8, lanes: u16) -> Option<Elements> {
    let float = |code, bits| {
        FLOATS
            .iter()
            .find(|float| float.1 == code && 8 * float.0.size() == bits as usize)
            .map(|float| float.0)
    };
    let known = match code {
        _ if lanes != 1 || !bits.is_multiple_of(8) => None,
        SIGNED | UNSIGNED => Elements::integer(code == SIGNED, bits as usize / 8),
        COMPLEX => float(2, bits / 2).map(Elements::Complex),
        BOOL if bits == 8 => Some(Elements::Bool),
        _ => float(code, bits).map(Elements::Plain),
    };
    let is_byte = u32::from(bits) * u32::from(lanes) == 8;
    known.or_else(|| is_byte.then(|| Elements::opaque(&format!("DLPack's type {code}"), 1)))
}

pub fn code(dtype: DType) -> u8 {
    let integer = if dtype.is_signed() { SIGNED } else { UNSIGNED };
    FLOATS.iter().find(|float| float.0 == dtype).map_or(integer, |float| float.1)
}

fn device([kind, number]: [i32; 2]) -> Result<Device, Refusal> {
    match kind {
        CPU | CUDA_HOST | ROCM_HOST => Ok(Device::Host),
        CUDA | CUDA_MANAGED => Ok(Device::Cuda(number as usize)),
        ROCM => Ok(Device::Hip(number as usize)),
        _ => Err(Refusal::Device(kind)),
    }
}

pub fn place(device: Device) -> [i32; 2] {
    match device {
        Device::Cuda(number) => [CUDA, number as i32],
        Device::Hip(number) => [ROCM, number as i32],
        _ => [CPU, 0],
    }
}
