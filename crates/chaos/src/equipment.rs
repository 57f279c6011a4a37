//! A rank's buffer and stream, on which it runs groups and checks every byte afterwards.

use std::ops::Range;

use unisono::{Buffer, Communicator, Result, Stream, raw};
use unisono_bootstrap::now;

use crate::call::{Call, Place};
use crate::canary::Canary;
use crate::program::Action;
use crate::report::Report;
use crate::trial::Trial;

/// What lies between the calls' buffers, and in their outputs at first.
const FILLER: u8 = 0xa5;
const GAP: usize = 256;

pub struct Equipment {
    pub buffer: Buffer<u8>,
    /// When the last group was submitted, which is after its data had been made.
    pub submitted: u64,
    stream: Stream,
    canary: Option<Canary>,
    uses_graphs: bool,
}

impl Equipment {
    pub const RECOVERY_COUNT: usize = 300;

    pub fn new(trial: &Trial, rank: usize) -> Result<Self> {
        let room =
            |calls: &[Call]| calls.iter().map(|call| call.most_bytes(trial.ranks()) + 6 * GAP).sum::<usize>();
        let groups = trial.program.steps.iter().filter_map(|step| match &step.action {
            Action::Group(calls) => Some(room(calls)),
            Action::Without(_, call) => Some(room(&[*call])),
            _ => None,
        });
        let bytes =
            groups.chain([room(trial.altered.as_slice())]).fold(16 * Self::RECOVERY_COUNT, usize::max);
        let device = trial.conditions.device(rank);
        Ok(Self {
            buffer: Buffer::zeroed(device, bytes)?,
            submitted: 0,
            stream: Stream::new(device)?,
            canary: Canary::new(device)?,
            uses_graphs: trial.conditions.graph,
        })
    }

    pub fn run(&mut self, communicator: &Communicator, calls: &[Call]) -> Result<()> {
        self.run_among(communicator, &Vec::from_iter(0..communicator.ranks()), calls)
    }

    /// Reports a problem if a byte outside the outputs has changed. So it does for a wrong one inside them, if the
    /// calls have succeeded or later work has run on them.
    pub fn run_among(&mut self, communicator: &Communicator, ranks: &[usize], calls: &[Call]) -> Result<()> {
        let place =
            Place { rank: ranks.partition_point(|&rank| rank < communicator.rank()), ranks: ranks.len() };
        let (mut image, mut outputs, mut group) = (vec![FILLER; GAP], Vec::new(), Vec::new());
        for call in calls {
            let (expected, input) = (call.output(place), append(&mut image, &call.input(place)));
            let output = if call.is_in_place() {
                input.clone()
            } else {
                append(&mut image, &vec![FILLER; expected.len()])
            };
            let [from, to] = [input.start, output.start]
                .map(|offset| (self.buffer.address() as usize + offset) as *mut u8);
            group.extend(call.to_raw(place, ranks, from, to));
            outputs.push((output, expected));
        }
        self.buffer.write(0, &image)?;
        self.submitted = now();
        let (outcome, were_used) = self.submit(communicator, &group)?;
        let mut found = vec![0; image.len()];
        self.buffer.read(0, &mut found)?;

        // After a failure, a peer may still be writing an output.
        for (range, expected) in outputs {
            let allowed = if outcome.is_ok() || were_used { &expected } else { &found[range.clone()] };
            image[range].copy_from_slice(allowed);
        }
        if image != found {
            let offset = image.iter().zip(&found).take_while(|(wanted, found)| wanted == found).count();
            Report::Problem(format!(
                "byte {offset} of {communicator:?} is wrong after {} gave {outcome:?}{}",
                calls[0],
                if were_used { ", and the kernel behind it has run" } else { "" }
            ))
            .send();
        }
        outcome
    }

    /// Gives the group's outcome, and whether a kernel behind it ran before the program knew that.
    fn submit(&self, communicator: &Communicator, group: &[raw::Call]) -> Result<(Result<()>, bool)> {
        // SAFETY: the calls lie in the buffer, which nothing else uses until the stream has been synchronised.
        let submit = || unsafe { raw::submit(communicator, group, &[self.stream.raw()]) };
        let queued =
            if self.uses_graphs { self.stream.capture(submit)?.launch(&self.stream) } else { submit() };
        // A host call that has returned is complete, whatever has happened since.
        let Some(canary) = &self.canary else { return Ok((queued, false)) };
        let were_used = queued.is_ok() && canary.runs_behind(&self.stream, communicator)?;
        // The stream does not know of raw calls, so it is the status that takes their failure.
        let outcome = queued.and(communicator.status());
        Ok((outcome.and(self.stream.synchronize()), were_used))
    }
}

/// Adds `bytes` and a gap to the image, and says where they are.
fn append(image: &mut Vec<u8>, bytes: &[u8]) -> Range<usize> {
    let start = image.len();
    image.extend_from_slice(bytes);
    image.resize((image.len() + GAP).next_multiple_of(8), FILLER);
    start..start + bytes.len()
}
