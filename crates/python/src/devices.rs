//! Names devices as Python's frameworks do, whose ROCm builds call an AMD GPU `cuda` too.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use unisono::Device;
use unisono::internal::gpu_numbered;

use crate::errors::exception;

/// Reads `cpu`, `cuda`, `cuda:1` or `auto`, or anything that prints as one, as a `torch.device` does.
pub fn read(device: Option<&Bound<PyAny>>) -> PyResult<Device> {
    let Some(device) = device else { return Ok(Device::Host) };
    let text = device.str()?.to_str()?.trim().to_lowercase();
    let own = || unisono::local_rank().map(Device::auto).map_err(exception);
    match text.split_once(':').map_or((&*text, None), |(kind, number)| (kind, Some(number.parse::<usize>())))
    {
        ("cpu" | "host", None | Some(Ok(_))) => Ok(Device::Host),
        ("auto", None) => own(),
        // With no GPU, opening the first says why.
        ("cuda", None) => Ok(Some(own()?).filter(|&own| own != Device::Host).unwrap_or(gpu_numbered(0))),
        ("cuda", Some(Ok(number))) => Ok(gpu_numbered(number)),
        _ => Err(PyValueError::new_err(format!("unknown device {text:?}; use cpu, cuda, cuda:N or auto"))),
    }
}

pub fn name(device: Device) -> String {
    match device {
        Device::Cuda(number) | Device::Hip(number) => format!("cuda:{number}"),
        _ => "cpu".to_owned(),
    }
}
