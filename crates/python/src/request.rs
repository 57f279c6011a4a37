//! The class `Request`: a send or a receive that runs in the background.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBytes;
use unisono::internal::{self, Envelope};
use unisono_bootstrap::Stopwatch;

use crate::array::Array;
use crate::errors::{duration, exception};
use crate::mailbox::Mailbox;
use crate::views;
use crate::waiting::POLL_INTERVAL;

/// A send or a receive that runs in the background, whether or not the program keeps this.
///
/// The communicator's timeout runs from when it is first waited for or tested.
#[pyclass(module = "unisono", frozen)]
pub struct Request {
    request: internal::Request,
    payload: Payload,
    result: PyOnceLock<Py<PyAny>>,
    mailbox: Py<Mailbox>,
}

pub enum Payload {
    Input(Arc<Array>),
    /// With the object that it was borrowed from.
    Output(Arc<Array>, Py<PyAny>),
    /// What decodes the bytes that the receive has allocated.
    Message(Py<PyAny>),
}

#[pymethods]
impl Request {
    /// Waits for its end, and gives what it has received, or None for a send.
    ///
    /// After `timeout` seconds, or if a signal handler raises, it moves no more data: a receive whose message has
    /// not begun is withdrawn, and with any other transfer the communicator fails.
    #[pyo3(signature = (timeout=None))]
    pub fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let (request, timeout, began) =
            (&self.request, timeout.map(duration).transpose()?, Stopwatch::start());
        let mut outcome = request.test();
        while outcome.is_none() {
            if let Err(raised) = py.check_signals() {
                py.detach(|| request.cancel());
                return Err(raised);
            }
            if let Some(timeout) = timeout.filter(|&timeout| began.elapsed() >= timeout) {
                py.detach(|| request.time_out(timeout));
            }
            outcome = py.detach(|| request.wait(POLL_INTERVAL));
        }
        self.mailbox.get().release_some();
        let envelope = outcome.expect("it has ended").map_err(exception)?;
        let result = self.result.get_or_try_init(py, || match &self.payload {
            Payload::Input(_) => Ok(py.None()),
            Payload::Output(array, object) => {
                views::write_back(py, [&**array]).map(|()| object.clone_ref(py))
            }
            Payload::Message(decode) => {
                decode.call1(py, (PyBytes::new(py, request.message()), envelope.peer))
            }
        });
        result.map(|result| result.clone_ref(py))
    }

    /// Whether it has ended, so that `wait` returns at once. It never waits, and raises if the transfer has failed.
    fn test(&self, py: Python) -> PyResult<bool> {
        if self._has_ended() { self.wait(py, None).map(|_| true) } else { Ok(false) }
    }

    /// The rank at its other end. It is None until the transfer has succeeded.
    #[getter]
    fn peer(&self) -> Option<usize> {
        self.envelope().map(|envelope| envelope.peer)
    }

    /// How many elements it has moved, or bytes for an object. It is None until the transfer has succeeded.
    #[getter]
    fn count(&self) -> Option<usize> {
        let size = match &self.payload {
            Payload::Input(array) | Payload::Output(array, _) => array.elements.size().max(1),
            Payload::Message(_) => 1,
        };
        self.envelope().map(|envelope| envelope.bytes / size)
    }

    /// Like `test`, but it leaves a failure to `wait`.
    fn _has_ended(&self) -> bool {
        self.request.test().is_some()
    }

    /// Has the mailbox's `next_ended` give `token` when this has ended.
    fn _announce(&self, token: u64) {
        let announcer = self.mailbox.get().announcer.clone();
        self._has_ended();
        self.request.on_end(move || _ = announcer.send(Some(token)));
    }
}

impl Request {
    pub fn new(mailbox: &Bound<Mailbox>, request: internal::Request, payload: Payload) -> Self {
        Self { request, payload, result: PyOnceLock::new(), mailbox: mailbox.clone().unbind() }
    }

    fn envelope(&self) -> Option<Envelope> {
        self.request.has_ended().then(|| self.request.test()?.ok()).flatten()
    }
}
