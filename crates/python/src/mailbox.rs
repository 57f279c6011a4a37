//! The classes `Mailbox` and `Request`: sends and receives with tags, which run in the background.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use unisono::{Device, internal};
use unisono_bootstrap::Stopwatch;

use crate::array::{Argument, Array};
use crate::errors::{exception, natural};
use crate::waiting::POLL_INTERVAL;
use crate::{lock, views};

/// One rank's tagged transfers of host arrays. Messages from one rank with one tag arrive in order.
#[pyclass(module = "unisono._native", frozen)]
pub struct Mailbox {
    /// It is dropped first, which ends the requests whose arrays are held below.
    mailbox: internal::Mailbox,
    /// The arrays of requests that may be pending, whether or not the program has kept them.
    held: Mutex<VecDeque<(internal::Request, Arc<Array>)>>,
    announcer: Sender<Option<u64>>,
    announced: Mutex<Receiver<Option<u64>>>,
}

/// A send or a receive. The communicator's timeout runs from when it is first waited for, tested or announced.
#[pyclass(module = "unisono._native", frozen)]
pub struct Request {
    request: internal::Request,
    array: Arc<Array>,
    is_written_back: AtomicBool,
    mailbox: Py<Mailbox>,
}

#[pymethods]
impl Mailbox {
    /// Starts a send.
    fn send(this: &Bound<Self>, input: &Bound<PyAny>, peer: i64, tag: i64) -> PyResult<Request> {
        let argument = Argument { call: &"send", name: "input" };
        let (array, peer) = (argument.read(input)?, natural("the peer", peer)?);
        // SAFETY: the array is held until the request has ended.
        Self::post(this, argument, array, |mailbox, at, bytes| unsafe { mailbox.send(at, bytes, peer, tag) })
    }

    /// Starts a receive from `source`, or with None from any rank. A shorter message fills the start of the array.
    fn receive(
        this: &Bound<Self>,
        output: &Bound<PyAny>,
        source: Option<i64>,
        tag: i64,
    ) -> PyResult<Request> {
        let argument = Argument { call: &"receive", name: "output" };
        let (array, source) =
            (argument.write(output)?, source.map(|source| natural("the peer", source)).transpose()?);
        // SAFETY: as above.
        Self::post(this, argument, array, |mailbox, at, bytes| unsafe {
            mailbox.receive(at, bytes, source, tag)
        })
    }

    /// Waits for the token of an announced request that has ended. It is None once the mailbox is closed.
    fn next_ended(&self, py: Python) -> Option<u64> {
        py.detach(|| lock(&self.announced).recv().ok().flatten())
    }

    /// Gives the pending sends `timeout` seconds, and then ends every request.
    fn close(&self, py: Python, timeout: f64) -> PyResult<()> {
        let timeout = duration(timeout)?;
        py.detach(|| self.mailbox.close(timeout));
        let _ = self.announcer.send(None);
        let _held = std::mem::take(&mut *lock(&self.held));
        Ok(())
    }
}

impl Mailbox {
    pub fn new(mailbox: internal::Mailbox) -> Self {
        let (announcer, announced) = mpsc::channel();
        Self { mailbox, held: Mutex::default(), announcer, announced: announced.into() }
    }

    fn post(
        this: &Bound<Self>,
        argument: Argument,
        array: Array,
        start: impl FnOnce(&internal::Mailbox, *mut u8, usize) -> unisono::Result<internal::Request> + Send,
    ) -> PyResult<Request> {
        argument.check_device(&array, Device::Host)?;
        let (mailbox, array) = (this.get(), Arc::new(array));
        let request =
            this.py().detach(|| start(&mailbox.mailbox, array.at(0), array.bytes())).map_err(exception)?;
        mailbox.release_some();
        if !request.has_ended() {
            lock(&mailbox.held).push_back((request.clone(), array.clone()));
        }
        Ok(Request { request, array, is_written_back: false.into(), mailbox: this.clone().unbind() })
    }

    /// Lets go of the arrays of the oldest requests that have ended. One that has not goes to the back.
    fn release_some(&self) {
        let mut held = lock(&self.held);
        let count = held.iter().take_while(|(request, _)| request.has_ended()).count();
        let _released: Vec<_> = held.drain(..count).collect();
        if !held.is_empty() {
            held.rotate_left(1);
        }
        // Dropping an array runs Python code.
        drop(held);
    }
}

#[pymethods]
impl Request {
    /// Waits for its end, and gives the rank at its other end.
    ///
    /// After `timeout` seconds, or if a signal handler raises, it moves no more data: a receive whose message has
    /// not begun is withdrawn, and with any other transfer the communicator fails.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<usize> {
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
        if !self.is_written_back.swap(true, Relaxed) {
            views::write_back(py, [&*self.array])?;
        }
        Ok(envelope.peer)
    }

    /// Whether it has ended, so that `wait` returns or raises at once.
    fn test(&self) -> bool {
        self.request.test().is_some()
    }

    /// Has the mailbox's `next_ended` give `token` when this has ended.
    fn announce(&self, token: u64) {
        let announcer = self.mailbox.get().announcer.clone();
        self.test();
        self.request.on_end(move || _ = announcer.send(Some(token)));
    }
}

fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| PyValueError::new_err(format!("the timeout is {seconds}; give seconds")))
}
