//! Waits without the GIL, and still runs Python's signal handlers. One that raises aborts what is being waited for.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use unisono::{AbortHandle, Error, ErrorKind};

use crate::errors::{exception, misuse};

const GLANCE: Duration = Duration::from_millis(20);
/// How long aborted work has to end, before it is left to end alone.
const UNWINDING: Duration = Duration::from_secs(2);

thread_local! {
    /// What ends the call that this thread is in.
    static CURRENT: Cell<Option<NonNull<AbortHandle>>> = const { Cell::new(None) };
    /// What a signal handler raised during that call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

struct Entered;

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.set(None);
    }
}

/// Runs `call` on this thread. The library calls [`run_signal_handlers`] from its slow waits.
pub fn here<T: Send>(
    py: Python,
    abort: &AbortHandle,
    call: impl FnOnce() -> unisono::Result<T> + Send,
) -> PyResult<T> {
    if CURRENT.get().is_some() {
        // It could wait for a lock that the interrupted call holds.
        return Err(misuse(
            "a signal handler cannot communicate while the call that it interrupted is waiting",
        ));
    }
    let outcome = {
        CURRENT.set(Some(abort.into()));
        let _entered = Entered;
        py.detach(call)
    };
    RAISED.take().map_or_else(|| outcome.map_err(exception), Err)
}

pub fn run_signal_handlers() {
    // Python runs them on its first thread alone.
    let Some(abort) = CURRENT.get().filter(|_| rustix::thread::gettid() == rustix::process::getpid()) else {
        return;
    };
    if let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) {
        RAISED.set(Some(raised));
        // SAFETY: the handle is borrowed by the call that this thread is in.
        unsafe { abort.as_ref() }.abort();
    }
}

/// Runs slow `work` that has no such waits on a thread of its own, and aborts it if it outlasts `patience`.
pub fn elsewhere<T: Send + 'static>(
    py: Python,
    abort: &AbortHandle,
    patience: Option<Duration>,
    work: impl FnOnce() -> unisono::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut outcome) = mpsc::sync_channel(1);
    let thread =
        std::thread::Builder::new().name("unisono-python".into()).spawn(move || _ = sender.send(work()));
    thread.map_err(|cause| exception(Error::system("starting a thread", cause)))?;
    let mut wait = |at_most| {
        let outcome = &mut outcome;
        py.detach(move || outcome.recv_timeout(at_most))
    };
    let began = Instant::now();
    let cause = loop {
        match wait(GLANCE) {
            Ok(outcome) => return outcome.map_err(exception),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                break exception(Error::new(
                    ErrorKind::Internal,
                    "a thread panicked; please report this bug",
                ));
            }
        }
        if let Err(raised) = py.check_signals() {
            break raised;
        }
        if let Some(patience) = patience.filter(|&patience| began.elapsed() > patience) {
            let message = format!("calls that were still queued after {patience:?} were aborted");
            break exception(Error::new(ErrorKind::Aborted, message));
        }
    };
    abort.abort();
    let _ = wait(UNWINDING);
    Err(cause)
}
