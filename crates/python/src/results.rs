//! Finds the tensors in a future's result without running Python code, in which a signal handler could raise.

use pyo3::prelude::*;
use pyo3::types::PyType;

/// A function that gives back a value of one class as it is, and passes any other to `otherwise`.
#[pyclass(module = "unisono._native", frozen)]
pub struct Bypass {
    class: Py<PyType>,
    otherwise: Py<PyAny>,
}

#[pymethods]
impl Bypass {
    #[new]
    fn new(kind: Py<PyType>, otherwise: Py<PyAny>) -> Self {
        Self { class: kind, otherwise }
    }

    #[pyo3(signature = (value, /))]
    fn __call__<'py>(&self, value: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        if value.get_type().is(&self.class) {
            Ok(value)
        } else {
            self.otherwise.bind(value.py()).call1((value,))
        }
    }
}
