//! One rank's end of dispatch and combine, on a heap of its own. [`unisono_gpu::experts`] says how they work.

mod host;
mod prepare;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bytemuck::Zeroable;
use unisono_bootstrap::{Result, lock};
use unisono_gpu::Hold;
use unisono_gpu::driver::Stream;
use unisono_gpu::experts::Kernels;
use unisono_gpu::experts::layout::{
    Call, Geometry, Kind, Launch, MOST_CHOICES, MOST_EXPERTS, MOST_RANKS, SCALED_ELEMENTS, Scaling, Signature,
};

use crate::pe::Pe;
use crate::refuse;

const MOST_TOKENS: u32 = 1 << 22;
const MOST_HIDDEN: u32 = 1 << 20;

/// What a rank on a GPU needs besides its heap.
pub struct GpuOptions<'a> {
    /// What holds a stream behind a failed call.
    pub hold: Arc<Hold>,
    /// The most that any call may take.
    pub most_blocks: Option<u32>,
    /// Where compiled kernels are kept.
    pub cache: Option<&'a Path>,
}

/// Names a call that has been sent, and has yet to be received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub u64);

/// Runs a rank's calls in the order in which they are made. Dropping it waits for those that are queued.
pub struct Exchange {
    /// Not dropped in a forked child, where it stands for the parent's resources.
    turn: ManuallyDrop<Mutex<Turn>>,
    pe: Arc<Pe>,
    state: usize,
    staging: usize,
}

struct Turn {
    /// `None` on the host.
    kernels: Option<Kernels>,
    /// How many calls have sent, and the receiving halves that are still due.
    sent: u64,
    pending: VecDeque<(Ticket, Launch)>,
}

impl Exchange {
    /// The size of the heap that so much staging needs.
    pub fn heap_bytes(ranks: usize, staging: usize) -> usize {
        staging.max(Geometry::least_staging(ranks)).saturating_add(Geometry::reserved(ranks) + 4096)
    }

    /// Every rank calls it, with a heap of its own.
    pub fn new(pe: Arc<Pe>, staging: usize, options: Option<GpuOptions>) -> Result<Self> {
        let (reserved, staging) =
            (Geometry::reserved(pe.count), staging.max(Geometry::least_staging(pe.count)));
        if pe.count > MOST_RANKS {
            refuse!(InvalidArgument, "experts can be spread over up to {MOST_RANKS} ranks, not {}", pe.count);
        }
        let kernels = pe.gpu().zip(options).map(|(heap, GpuOptions { hold, most_blocks, cache })| {
            Kernels::new(pe.world.session(), (heap, pe.clone()), hold, most_blocks, cache)
        });
        let kernels = kernels.transpose().map_err(|error| pe.fail(error))?;
        let Some(state) = pe.allocate(reserved.saturating_add(staging), 1, false)? else {
            refuse!(System, "{} has no room for the experts' {staging} bytes of staging", pe.device)
        };
        match pe.gpu() {
            Some(heap) => heap.zero(state as u64, reserved).map_err(|error| pe.fail(error))?,
            // SAFETY: the block lies in the heap, and no rank uses it before the barrier.
            None => unsafe { (state as *mut u8).write_bytes(0, reserved) },
        }
        crate::communicator::barrier(&*pe.world)?;
        let turn = ManuallyDrop::new(Mutex::new(Turn { kernels, sent: 0, pending: VecDeque::new() }));
        Ok(Self { turn, pe, state, staging })
    }

    /// Waits for the calls that are queued, and gives any failure.
    pub fn finish(&self) -> Result<()> {
        if self.pe.session().is_inherited() {
            return self.pe.status();
        }
        lock(&self.turn).kernels.as_ref().map_or(Ok(()), Kernels::finish).and_then(|()| self.pe.status())
    }

    /// Runs the calls on the host, or queues them. With `only_sends`, the last stops when it has sent.
    ///
    /// If any is refused, none runs.
    ///
    /// # Safety
    /// Their arrays have the sizes that their shapes demand. Those and the stream stay valid until they have run.
    pub unsafe fn submit(&self, calls: &[Call], only_sends: bool, stream: Stream) -> Result<Ticket> {
        self.pe.status()?;
        let turn = &mut *lock(&self.turn);
        let plan = |(index, call)| self.plan(turn, call, only_sends && index + 1 == calls.len());
        for launch in calls.iter().enumerate().map(plan).collect::<Result<Vec<_>>>()? {
            // SAFETY: the caller's promise.
            unsafe { self.run(turn, launch, stream) }?;
            turn.sent += u64::from(launch.sends);
            if launch.sends > launch.receives {
                turn.pending.push_back((Ticket(turn.sent), launch));
            }
        }
        Ok(Ticket(turn.sent))
    }

    /// Runs or queues the rest of a call that has only sent.
    ///
    /// # Safety
    /// The call's outputs and routes, its weights and the stream stay valid until that has run.
    pub unsafe fn receive(&self, ticket: Ticket, stream: Stream) -> Result<()> {
        self.pe.status()?;
        let turn = &mut *lock(&self.turn);
        let index = turn.pending.iter().position(|pending| pending.0 == ticket);
        let Some((_, launch)) = index.and_then(|index| turn.pending.remove(index)) else {
            refuse!(InvalidUsage, "this call has been received already")
        };
        let launch = Launch { sends: 0, receives: 1, rounds_ago: 1 + turn.sent - ticket.0, ..launch };
        // SAFETY: the caller's promise.
        unsafe { self.run(turn, launch, stream) }
    }

    /// # Safety
    /// As for `submit`.
    unsafe fn run(&self, turn: &mut Turn, launch: Launch, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &mut turn.kernels {
                Some(kernels) => kernels.check().and_then(|()| kernels.launch(launch, stream)),
                None => host::run(&self.pe, &launch).map_err(|error| self.pe.fail(error)),
            }
        }
    }

    fn plan(&self, turn: &Turn, call: &Call, only_sends: bool) -> Result<Launch> {
        let (mut call, kind, ranks) = (*call, call.signature.kind(), self.pe.count);
        check(&call, self.pe.number, ranks)?;
        call.signature.most_tokens = call.most_tokens * call.signature.by_expert;
        let (signature, state) = (&mut call.signature, self.state as u64);
        if matches!(kind, Kind::Layout | Kind::Route | Kind::Quantize) {
            return Ok(Launch {
                geometry: Geometry::of_rows(signature, ranks),
                call,
                state,
                ..Launch::zeroed()
            });
        }
        let kernels = turn.kernels.as_ref().filter(|_| kind != Kind::Count);
        signature.blocks = kernels.map_or(1, |kernels| kernels.blocks(signature.blocks));
        let (staging, wanted) = (self.staging, *signature);
        let geometry = match Geometry::new(signature, ranks, staging) {
            Ok(geometry) => geometry,
            Err(needed) => refuse!(
                InvalidArgument,
                "{wanted} needs {needed} bytes of staging, but the buffer was made with {staging}"
            ),
        };
        let is_one_round = kind == Kind::Count
            || (signature.by_expert != 0 && signature.blocks * geometry.batch >= signature.most_tokens);
        if only_sends && !is_one_round {
            refuse!(
                InvalidArgument,
                "{wanted} cannot be received later: that takes a call by expert, and staging for all of its tokens, \
                 but the buffer was made with {staging} bytes"
            );
        }
        if turn.pending.front().is_some_and(|(oldest, _)| !is_one_round || oldest.0 < turn.sent) {
            refuse!(
                InvalidUsage,
                "an earlier call has been sent but not received, and only one call by expert may follow it; call its hook first"
            );
        }
        Ok(Launch { call, geometry, state, sends: 1, receives: (!only_sends).into(), ..Launch::zeroed() })
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !self.pe.session().is_inherited() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.turn) };
        }
    }
}

/// Refuses a call that is past the limits, whatever the staging.
pub fn check(call: &Call, own: usize, ranks: usize) -> Result<()> {
    let Signature { by_expert, experts, top_k, hidden, side_words, .. } = call.signature;
    let (kind, group) = (call.signature.kind(), SCALED_ELEMENTS as u32);
    if experts == 0 || experts as usize > MOST_EXPERTS || !(experts as usize).is_multiple_of(ranks) {
        refuse!(
            InvalidArgument,
            "there are {experts} experts; give a multiple of the {ranks} ranks, up to {MOST_EXPERTS}"
        );
    }
    if !(by_expert..=MOST_CHOICES as u32).contains(&top_k)
        || (kind == Kind::Combine && side_words as usize > MOST_CHOICES)
    {
        refuse!(
            InvalidArgument,
            "top-k is {}; give 1 to {MOST_CHOICES}",
            if kind == Kind::Combine { top_k.max(side_words) } else { top_k }
        );
    }
    if kind != Kind::Layout
        && (hidden == 0 || hidden > MOST_HIDDEN || !hidden.is_multiple_of(group) || side_words > hidden)
    {
        refuse!(
            InvalidArgument,
            "the hidden size is {hidden}; give a multiple of {group}, up to {MOST_HIDDEN}"
        );
    }
    if kind == Kind::Quantize && call.scaling == Scaling::Exponent as u32 && !hidden.is_multiple_of(4 * group)
    {
        refuse!(
            InvalidArgument,
            "the hidden size is {hidden}, but scales of one byte need a multiple of {}",
            4 * group
        );
    }
    if call.tokens.max(call.most_tokens) > MOST_TOKENS {
        refuse!(
            InvalidArgument,
            "a rank may have up to {MOST_TOKENS} tokens, not {}",
            call.tokens.max(call.most_tokens)
        );
    }
    if call.tokens > call.most_tokens {
        refuse!(
            InvalidArgument,
            "rank {own} has {} tokens, but the buffer was made for {}",
            call.tokens,
            call.most_tokens
        );
    }
    Ok(())
}
