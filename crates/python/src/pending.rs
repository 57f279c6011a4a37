//! Keeps the arrays of queued GPU calls alive until those have run.

use std::collections::VecDeque;

use unisono::Result;
use unisono::raw::StreamHandle;
use unisono_gpu::driver::{Event, Gpu, Stream};

use crate::array::Array;

/// A communicator's calls run in order, so they end in order.
pub struct Pending {
    gpu: Gpu,
    calls: VecDeque<(Event, Vec<Array>)>,
    spare: Vec<Event>,
}

impl Pending {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, calls: VecDeque::new(), spare: Vec::new() }
    }

    /// Takes the arrays of the call that has just been queued, and leaves those of calls that have ended.
    ///
    /// A captured call's arrays are left too: as for any kernel in a graph, they are the graph's owner's concern.
    ///
    /// # Safety
    /// The stream is alive.
    pub unsafe fn exchange(&mut self, stream: StreamHandle, arrays: &mut Vec<Array>) -> Result<()> {
        // SAFETY: the caller's promise, and the stream is not kept.
        let stream = unsafe { Stream::from_raw(stream.as_ptr()) };
        if self.gpu.capture(stream)?.is_some() {
            return Ok(());
        }
        let event = self.spare.pop().map_or_else(|| Event::new(&self.gpu), Ok)?;
        event.record(stream)?;
        self.calls.push_back((event, std::mem::take(arrays)));
        self.release(arrays, 1)
    }

    pub fn is_busy(&self) -> bool {
        self.calls.back().is_some_and(|(event, _)| event.is_done().is_ok_and(|is_done| !is_done))
    }

    /// Adds the arrays of calls that have ended to `ended`, without asking about the `newest` few.
    pub fn release(&mut self, ended: &mut Vec<Array>, newest: usize) -> Result<()> {
        while self.calls.len() > newest && self.calls[0].0.is_done()? {
            let (event, arrays) = self.calls.pop_front().expect("there is one");
            ended.extend(arrays);
            self.spare.push(event);
        }
        Ok(())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        // What is left could not be shown to be idle.
        self.calls.drain(..).for_each(std::mem::forget);
    }
}
