//! Records a rank's calls: always the last few, for errors to show, and with `UNISONO_TRACE` all, in a file.

mod file;
pub mod format;
mod marks;

use std::path::Path;
use std::sync::Arc;

use unisono_bootstrap::Session;
use unisono_gpu::KernelTrace;
use unisono_plan::{Call, Direction, Signature, Transfer};

use crate::{Device, Result};
use file::TraceFile;
use format::{Event, Header};
use marks::MarkWriter;

/// These stand in the low byte of a transfer's second word, where a collective has its kind.
const SEND: u8 = 0xff;
const RECEIVE: u8 = 0xfe;

pub(crate) struct Recorder {
    session: Arc<Session>,
    collectives: u64,
    file: Option<Arc<TraceFile>>,
    mark_writer: Option<MarkWriter>,
}

impl Recorder {
    pub fn new(
        session: &Arc<Session>,
        name: Option<&str>,
        device: Device,
        trace: Option<&Path>,
    ) -> Result<Self> {
        session.set_names(name, describe);
        let aligns =
            session.machines() > 1 && session.all_gather("tracing", &u8::from(trace.is_some()))?.contains(&1);
        let clock_offset =
            if aligns { unisono_net::clock_offset(session, unisono_bootstrap::now)? } else { 0 };
        let create = |directory| {
            TraceFile::create(
                directory,
                &Header::new(session, name, device, clock_offset),
                session.abort_flag(),
            )
        };
        Ok(Self {
            session: session.clone(),
            collectives: 0,
            file: trace.map(create).transpose()?,
            mark_writer: None,
        })
    }

    /// Adds the kernels' marks to the file.
    pub fn follow(&mut self, marks: Option<Arc<KernelTrace>>) -> Result<()> {
        self.mark_writer =
            marks.zip(self.file.clone()).map(|(marks, file)| MarkWriter::start(marks, file)).transpose()?;
        Ok(())
    }

    /// Records a group that is about to run.
    #[inline]
    pub fn begin(&mut self, calls: &[Call], transfers: &[Transfer]) -> Result<()> {
        for call in calls {
            self.collectives += 1;
            self.session.record(self.collectives, call.signature.to_words());
        }
        transfers.iter().for_each(|transfer| self.session.record(0, words(transfer)));
        self.file.as_ref().map_or(Ok(()), |file| self.trace(file, calls, transfers))
    }

    /// Records that the group has run or, on a GPU, has been queued.
    #[inline]
    pub fn end(&self) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| file.write_now([Event::Return]))
    }

    #[cold]
    fn trace(&self, file: &TraceFile, calls: &[Call], transfers: &[Transfer]) -> Result<()> {
        let numbers = self.collectives + 1 - calls.len() as u64..;
        let collectives =
            calls.iter().zip(numbers).map(|(call, number)| (Some(number), call.signature.to_words()));
        let all = collectives.chain(transfers.iter().map(|transfer| (None, words(transfer))));
        file.write_now(all.map(|(number, words)| Event::Call { number, what: describe(words) }))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.mark_writer = None;
        // Nobody is left to be told of a failure.
        let _ = self.file.as_ref().map(|file| file.write_now([Event::Leave]));
    }
}

#[inline]
fn words(transfer: &Transfer) -> [u64; 2] {
    let kind = if transfer.direction == Direction::Send { SEND } else { RECEIVE };
    [transfer.bytes, u64::from(kind) | (transfer.peer as u64) << 32]
}

fn describe(words @ [bytes, kind]: [u64; 2]) -> String {
    match kind as u8 {
        SEND => format!("send({bytes} bytes, to rank {})", kind >> 32),
        RECEIVE => format!("receive({bytes} bytes, from rank {})", kind >> 32),
        _ => Signature::describe(words),
    }
}
