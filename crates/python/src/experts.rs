//! The class `Exchange`: dispatch and combine on plain addresses, for `unisono.deep_ep`, which checks its tensors.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use unisono::experts::raw::{self, Call, Geometry, Kind, Ticket};
use unisono::{Communicator, DType};

use crate::errors::{exception, natural, parse};
use crate::member::{self, Close, GRACE, Member};
use crate::{devices, waiting};

struct Joined {
    exchange: raw::Exchange,
    communicator: Communicator,
}

struct Rank {
    member: Member<Joined>,
    /// Whether the program has heard of an error.
    has_reported: AtomicBool,
}

/// One rank's staging and kernels, on a communicator of their own.
#[pyclass(module = "unisono._native", frozen)]
pub struct Exchange(Arc<Rank>);

#[pymethods]
impl Exchange {
    #[staticmethod]
    fn join(
        py: Python,
        id: &[u8],
        rank: i64,
        ranks: i64,
        device: &Bound<PyAny>,
        staging: i64,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let ((id, rank, ranks), device) = (member::read_seat(id, rank, ranks)?, devices::read(Some(device))?);
        let staging = natural("the buffer's size", staging)?;
        let joined = member::join(py, timeout, move |config| {
            let communicator = Communicator::join_with(&id, rank, ranks, device, &config.name("experts"))?;
            Ok(Joined { exchange: raw::Exchange::new(&communicator, staging)?, communicator })
        })?;
        let member = Member::new(joined, |joined| joined.communicator.abort_handle());
        Ok(Self(member::close_at_exit(Rank { member, has_reported: false.into() })))
    }

    #[staticmethod]
    fn staging_for(ranks: u16, experts: u32, top_k: u8, tokens: u32, row_bytes: u32) -> usize {
        Geometry::staging_for(
            ranks.into(),
            (experts as usize, top_k.into()),
            tokens as usize,
            row_bytes as usize,
        )
    }

    /// The lengths of a dispatch's routes and arrivals. It refuses one that is past the limits.
    fn handle_words(&self, call: &Bound<PyDict>) -> PyResult<[usize; 2]> {
        let (call, joined) = (read("dispatch", call)?, self.0.member.get()?);
        raw::check(&call, &joined.communicator).map_err(exception)?;
        Ok(call.handle_words(joined.communicator.ranks()))
    }

    /// Each call is its kind, and its numbers and addresses by name. It gives the ticket of the last.
    fn submit(
        &self,
        py: Python,
        calls: Vec<(String, Bound<PyDict>)>,
        only_sends: bool,
        stream: usize,
    ) -> PyResult<u64> {
        let calls = calls.iter().map(|(kind, fields)| read(kind, fields)).collect::<PyResult<Vec<_>>>()?;
        // SAFETY: the package has checked the tensors, and keeps them as PyTorch's streams demand.
        let submit =
            |it: &raw::Exchange| unsafe { it.submit(&calls, only_sends, (stream as *mut c_void).into()) };
        self.call(py, submit).map(|ticket| ticket.0)
    }

    fn receive(&self, py: Python, ticket: u64, stream: usize) -> PyResult<()> {
        // SAFETY: as in `submit`.
        self.call(py, |exchange| unsafe { exchange.receive(Ticket(ticket), (stream as *mut c_void).into()) })
    }

    fn finish(&self, py: Python) -> PyResult<()> {
        self.call(py, raw::Exchange::finish)
    }

    fn abort(&self) {
        self.0.has_reported.store(true, Relaxed);
        self.0.member.abort();
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.0.close(py, None)
    }
}

impl Exchange {
    fn call<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&raw::Exchange) -> unisono::Result<T> + Send,
    ) -> PyResult<T> {
        let note =
            |joined: &Joined| self.0.has_reported.store(joined.communicator.status().is_err(), Relaxed);
        self.0.member.call(py, |joined| call(&joined.exchange).inspect_err(|_| note(joined)))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            // The collector may have come here while an exception is on its way.
            let passing = PyErr::take(py);
            let closed = self.0.close(py, passing.is_some().then_some(GRACE));
            closed.unwrap_or_else(|error| error.write_unraisable(py, None));
            passing.into_iter().for_each(|passing| passing.restore(py));
        });
    }
}

impl Close for Rank {
    /// Raises a failure of queued calls that nothing else has.
    fn close(&self, py: Python, patience: Option<Duration>) -> PyResult<()> {
        let Some(joined) = self.member.take().filter(|_| !self.member.is_inherited()) else { return Ok(()) };
        if Arc::strong_count(&joined) > 1 {
            // A call is still in it, on another thread or under a signal handler. That call will drop it.
            self.member.abort();
            return Ok(());
        }
        let had_reported = self.has_reported.load(Relaxed);
        let finish =
            move || joined.exchange.finish().or_else(|error| if had_reported { Ok(()) } else { Err(error) });
        waiting::elsewhere(py, self.member.handle(), patience, finish)
    }
}

fn read(kind: &str, fields: &Bound<PyDict>) -> PyResult<Call> {
    let mut call = Call::new(match kind {
        "layout" => Kind::Layout,
        "route" => Kind::Route,
        "quantize" => Kind::Quantize,
        "count" => Kind::Count,
        "dispatch" => Kind::Dispatch,
        "repeat" => Kind::Repeat,
        "combine" => Kind::Combine,
        _ => return Err(PyKeyError::new_err(kind.to_owned())),
    });
    for (name, value) in fields {
        let name = name.cast::<PyString>()?.to_str()?;
        let wrong = |_| PyValueError::new_err(format!("{name} is {value}, which is out of range"));
        macro_rules! assign {
            ([$($shared:ident)*] $($own:ident)*) => {
                match name {
                    $(stringify!($shared) => call.signature.$shared = value.extract().map_err(wrong)?,)*
                    $(stringify!($own) => call.$own = value.extract().map_err(wrong)?,)*
                    "dtype" => call.signature.dtype = parse::<DType>(value.extract()?)? as u32,
                    "first_bias" => call.biases[0] = value.extract()?,
                    "second_bias" => call.biases[1] = value.extract()?,
                    _ => return Err(PyKeyError::new_err(name.to_owned())),
                }
            };
        }
        assign!(
            [by_expert experts top_k hidden side_words blocks]
            tokens most_tokens capacity scaling input output side_input side_output choices choices_output weights
            weights_output mask expert_counts counts ranges sources routes arrivals
        );
    }
    Ok(call)
}
