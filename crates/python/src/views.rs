//! PyTorch's negated and conjugated views. DLPack lends their bytes, which are not their values, so a copy stands in.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::array::{Array, Refusal};

/// The view for which an array stands in.
pub struct LazyView {
    address: usize,
    write_back: Py<PyAny>,
}

/// Whether the object is such a view.
pub fn is_lazy(object: &Bound<PyAny>) -> PyResult<bool> {
    let py = object.py();
    let is = |name| object.call_method0(name)?.is_truthy();
    Ok(object.get_type().hasattr(intern!(py, "is_neg"))?
        && (is(intern!(py, "is_neg"))? || is(intern!(py, "is_conj"))?))
}

/// A tensor with the view's values.
pub fn resolve<'py>(view: &Bound<'py, PyAny>) -> Result<(Bound<'py, PyAny>, LazyView), Refusal> {
    if !view.call_method0("is_contiguous")?.is_truthy()? {
        return Err(Refusal::NotContiguous);
    }
    let (values, write_back) =
        view.py().import("unisono._views")?.call_method1("resolve", (view,))?.extract()?;
    Ok((values, LazyView { address: view.call_method0("data_ptr")?.extract()?, write_back }))
}

/// Gives the views the values that a call has written, or has queued the writing of, in their place.
pub fn write_back<'a>(py: Python, arrays: impl IntoIterator<Item = &'a Array>) -> PyResult<()> {
    let mut views =
        arrays.into_iter().filter(|array| array.is_output).filter_map(|array| array.view.as_ref());
    views.try_for_each(|view| view.write_back.call0(py).map(drop))
}

/// Refuses a group in which a copy would hide from one call what another writes.
pub fn check_apart(arrays: &[Array]) -> PyResult<()> {
    let start = |array: &Array| array.view.as_ref().map_or(array.address, |view| view.address);
    let conflict = |one: &Array, other: &Array| {
        !std::ptr::eq(one, other)
            && (one.is_output || other.is_output)
            && start(one).max(start(other)) < (start(one) + one.bytes()).min(start(other) + other.bytes())
    };
    if arrays.iter().any(|one| one.view.is_some() && arrays.iter().any(|other| conflict(one, other))) {
        return Err(PyValueError::new_err(
            "a negated or conjugated view shares memory with another array of the group, which writes one of \
             them; make those calls outside a group",
        ));
    }
    Ok(())
}
