//! Result codes, the last error's message, and the boundary that every entry point runs in.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use unisono::internal::log;
use unisono::{Error, ErrorKind, Result};

use crate::environment;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Status {
    Success = 0,
    DeviceError = 1,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
    InProgress = 7,
}

impl From<()> for Status {
    fn from((): ()) -> Self {
        Self::Success
    }
}

impl From<ErrorKind> for Status {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidArgument => Self::InvalidArgument,
            ErrorKind::InvalidUsage | ErrorKind::Aborted => Self::InvalidUsage,
            // The code for a timeout is newer than the version that this library reports.
            ErrorKind::Remote | ErrorKind::Timeout => Self::RemoteError,
            ErrorKind::System => Self::SystemError,
            ErrorKind::Device => Self::DeviceError,
            _ => Self::InternalError,
        }
    }
}

/// The process's latest message. Nobody waits for this lock, which a forked child may inherit locked.
static LATEST: Mutex<String> = Mutex::new(String::new());

thread_local! {
    /// This thread's message, until it has been asked for.
    static UNREAD: Cell<Option<String>> = const { Cell::new(None) };
    /// What `ncclGetLastError` last pointed this thread to.
    static SHOWN: RefCell<CString> = RefCell::default();
}

/// Runs the body of the entry point `name`, and turns its error or its panic into a code.
#[inline]
pub fn enter<T: Into<Status>>(name: &str, body: impl FnOnce() -> Result<T>) -> Status {
    match contain(body) {
        Ok(outcome) => outcome.into(),
        Err(error) => report(name, &error),
    }
}

/// Turns a panic into an error.
#[inline]
pub fn contain<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(panicked(&*payload)))
}

#[cold]
fn panicked(payload: &(dyn Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::new(ErrorKind::Internal, format!("unisono panicked ({text}); please report this bug"))
}

/// Makes `error` the last error, and gives its code.
#[cold]
pub fn report(name: &str, error: &Error) -> Status {
    let message = format!("{name}: {error}");
    // A program that polls a failed communicator would otherwise fill the log.
    let mut is_news = true;
    if let Ok(mut latest) = LATEST.try_lock() {
        is_news = *latest != message;
        latest.clone_from(&message);
    }
    let _ = contain(|| {
        if is_news && environment::logs_errors() {
            log::warn!("{message}");
        }
        Ok(())
    });
    let _ = UNREAD.try_with(|unread| unread.set(Some(message)));
    error.kind().into()
}

/// This thread's unread message, or else the process's latest. The text lasts until the thread asks again.
pub fn last_error() -> *const c_char {
    let unread = UNREAD.try_with(Cell::take).ok().flatten();
    let message = unread.or_else(|| LATEST.try_lock().ok().map(|latest| latest.clone()));
    let text = message.and_then(|message| CString::new(message.replace('\0', "\\0")).ok());
    let show = |shown: &RefCell<CString>| {
        let mut shown = shown.borrow_mut();
        if let Some(text) = text.filter(|text| *text != *shown) {
            *shown = text;
        }
        shown.as_ptr()
    };
    SHOWN.try_with(show).unwrap_or(c"".as_ptr())
}

#[cold]
pub fn invalid_argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub fn invalid_usage(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidUsage, message)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(enter("ncclCall", || -> Result<()> { panic!("planted") }), Status::InternalError);
        // SAFETY: the text lasts until this thread asks again.
        let message = unsafe { CStr::from_ptr(last_error()) }.to_string_lossy();
        assert!(message.starts_with("ncclCall: ") && message.contains("planted"), "{message}");
    }
}
