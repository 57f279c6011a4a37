//! The thread that carries the marks of a rank's kernels to its trace file.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use unisono_gpu::KernelTrace;

use super::file::TraceFile;
use super::format::{Event, Record};
use crate::{Error, Result};

/// A rank that is killed loses the marks of about this long.
const PERIOD: Duration = Duration::from_millis(10);

/// Dropping it carries the last marks.
pub(super) struct MarkWriter(Option<(Sender<()>, JoinHandle<()>)>);

impl MarkWriter {
    pub fn start(marks: Arc<KernelTrace>, file: Arc<TraceFile>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let carry = move || {
            unisono_bootstrap::leave_signals_to_the_program();
            let mut goes_on = true;
            while goes_on {
                goes_on = stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout);
                let records = marks.take().into_iter();
                let records =
                    records.map(|(time, block, mark)| Record { time, event: Event::Kernel { block, mark } });
                goes_on &= file.write(records).is_ok();
            }
        };
        let thread = thread::Builder::new().name("unisono-trace".into()).spawn(carry);
        Ok(Self(Some((
            stop,
            thread.map_err(|cause| Error::system("starting a thread for UNISONO_TRACE", cause))?,
        ))))
    }
}

impl Drop for MarkWriter {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
