//! The short cut for small calls: one round of LL128, in which a rank fills its slots and then reads its peers'.
//!
//! The program is turned into offsets once, since at this size walking it takes as long as the exchange. Peers cannot
//! tell the short cut from the program.

use unisono_bootstrap::Result;
use unisono_numeric::{Op, Reduction, Sink, Source, reduce};
use unisono_plan::program::{Operand, Space};
use unisono_plan::{Call, Choice, Chosen, Protocol, Route, Signature};

use crate::float_mode::DefaultFloatMode;
use crate::rounds::Rounds;
use crate::segment::Segment;
use crate::segment::frames::{self, Frames, Lines};
use crate::segment::staging::Ring;

const ENTRIES: usize = 16;
/// The longest part that is reduced this way.
const MOST_REDUCED: usize = 2048;

/// Where one peer's part is unpacked to be reduced.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Landing(#[expect(dead_code, reason = "reached through pointers")] [u8; MOST_REDUCED]);

/// One part's way, as offsets into the input, the round's areas or the output.
#[derive(Clone, Copy)]
struct Hop {
    from: usize,
    to: usize,
}

#[derive(Default)]
struct Exchange {
    /// `None` while the entry is empty.
    signature: Option<Signature>,
    bytes: usize,
    /// From the input to slots.
    sends: Vec<Hop>,
    /// From the input to the output.
    own: Option<Hop>,
    /// From each sender's slot to the output, or to the landings where there are `terms`.
    receives: Vec<(usize, Hop)>,
    /// What is reduced, in order. This rank's own part is at `own_term`.
    terms: Vec<Source>,
    own_term: usize,
}

/// The exchanges of recent calls.
pub(crate) struct Exchanges {
    entries: Box<[Exchange; ENTRIES]>,
    landings: Box<[Landing]>,
}

// SAFETY: between calls, the terms that are used again point only into the landings.
unsafe impl Send for Exchanges {}

impl Exchanges {
    pub fn new(ranks: usize) -> Self {
        Self { entries: Box::default(), landings: vec![Landing([0; MOST_REDUCED]); ranks].into() }
    }

    /// For when selection has changed.
    pub fn forget(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.signature = None);
    }

    #[inline]
    pub fn knows(&self, signature: &Signature) -> bool {
        self.entries[index(signature)].signature.as_ref() == Some(signature)
    }

    /// Says whether the choice has a short cut, which is then known.
    pub fn learn(&mut self, signature: &Signature, choice: &Choice, segment: &Segment) -> bool {
        let Chosen { program, geometry, .. } = &choice.staged;
        let (variant, bytes) = (program.variant, geometry.stride as usize);
        let is_short = (variant.protocol, variant.route) == (Protocol::LL128, Route::Pull)
            && segment.places > 1
            && choice.direct.is_none()
            && program.phases.iter().map(|phase| phase.repeats).eq([1, 1])
            && bytes > 0
            && geometry.chunk >= geometry.stride
            && (!signature.collective.reduces() || (bytes <= MOST_REDUCED && signature.op != Op::PreMulSum));
        if !is_short {
            return false;
        }
        let (_, distance) = segment.areas(Ring::LL128, 0);
        let offset = |operand: &Operand| match operand.space {
            Space::Slot => operand.place * distance + operand.index.first * geometry.slot as usize,
            _ => operand.index.first * bytes,
        };
        let entry = &mut self.entries[index(signature)];
        (entry.signature, entry.bytes, entry.own) = (None, bytes, None);
        entry.sends.clear();
        entry.receives.clear();
        entry.terms.clear();
        for (number, phase) in program.phases.iter().enumerate() {
            for step in &phase.steps {
                let is_whole = geometry.length(step.part.first, 0, geometry.chunk) == geometry.stride
                    && step.operands().all(|operand| !operand.is_partial);
                if !is_whole || step.reduces && !(entry.terms.is_empty() && step.destinations.len() == 1) {
                    return false;
                }
                for (source, to) in
                    step.sources.iter().flat_map(|from| step.destinations.iter().map(move |to| (from, to)))
                {
                    let (hop, term) = (Hop { from: offset(source), to: offset(to) }, entry.terms.len());
                    match (number, source.space, to.space, step.reduces) {
                        (0, Space::Input, Space::Slot, false) => entry.sends.push(hop),
                        (_, Space::Input, Space::Output, _) if entry.own.is_none() => {
                            (entry.own, entry.own_term) = (Some(hop), term);
                        }
                        (1, Space::Slot, Space::Output, false) => entry.receives.push((source.sender, hop)),
                        (1, Space::Slot, Space::Output, true) => {
                            entry.receives.push((source.sender, Hop { to: term * MOST_REDUCED, ..hop }));
                        }
                        _ => return false,
                    }
                    if step.reduces {
                        let address = self.landings.as_mut_ptr().wrapping_add(term).cast_const().cast();
                        entry.terms.push(Source { address, partial: false, scalar: 0 });
                    }
                }
            }
        }
        entry.signature = Some(*signature);
        true
    }

    /// # Safety
    /// The call's signature must be known, and its buffers valid.
    #[inline]
    pub unsafe fn run(&mut self, call: &Call, rounds: &mut Rounds) -> Result<()> {
        let (signature, input, output) = (&call.signature, call.input as *const u8, call.output as *mut u8);
        let Exchange { bytes, sends, own, receives, terms, own_term, .. } =
            &mut self.entries[index(signature)];
        let (bytes, reduces) = (*bytes, !terms.is_empty());
        rounds.begin_call(signature, 0, None);
        rounds.begin_round(Ring::LL128)?;
        let (areas, _) = rounds.segment().areas(Ring::LL128, rounds.round());
        let flag = Lines::flag(rounds.round(), rounds.digest());
        let landing = if reduces { self.landings.as_mut_ptr().cast() } else { output };

        // SAFETY: the offsets are those of a checked program, whose phases run in order here. A frame is read only
        // once it has arrived, and a landing holds a part.
        unsafe {
            for hop in &*sends {
                frames::pack::<Lines>(areas.add(hop.to), input.add(hop.from), bytes, flag);
            }
            rounds.waiter.wake_all();
            if let Some(hop) = own.filter(|hop| !reduces && input.add(hop.from) != output.add(hop.to)) {
                output.add(hop.to).copy_from_nonoverlapping(input.add(hop.from), bytes);
            }
            // Spinning on all senders at once would take their lines from them while they write.
            let second = if bytes > Lines::PAYLOAD { Lines::FRAME } else { 0 };
            let has_begun = |hop: &Hop| {
                Lines::has_arrived(areas.add(hop.from), flag)
                    & Lines::has_arrived(areas.add(hop.from + second), flag)
            };
            rounds.waiter.spin(|| receives.iter().all(|(_, hop)| has_begun(hop)));
            for &(sender, hop) in &*receives {
                let await_frame = |frame| rounds.until(sender, || Lines::has_arrived(frame, flag));
                frames::unpack::<Lines, _>(
                    areas.add(hop.from),
                    landing.add(hop.to),
                    bytes,
                    flag,
                    await_frame,
                )?;
                rounds.note_seen(sender);
            }
            // The next round is likely to be like this one, and its stores then find their lines here.
            let (next, _) = rounds.segment().areas(Ring::LL128, rounds.round() + 1);
            for hop in &*sends {
                Lines::claim(next.add(hop.to), bytes);
            }
            if let Some(hop) = own.filter(|_| reduces) {
                let Signature { dtype, op, count, .. } = *signature;
                terms[*own_term].address = input.add(hop.from);
                let sink = Sink { address: output.add(hop.to), partial: false, streaming: false };
                let reduction = Reduction { dtype, op, ranks: rounds.segment().places as u32 };
                let _mode = DefaultFloatMode::enter(Some(reduction));
                reduce(reduction, terms, &[sink], count as usize);
            }
        }
        Ok(())
    }
}

#[inline]
fn index(signature: &Signature) -> usize {
    let key = signature.count << 4 | signature.collective as u64;
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - ENTRIES.ilog2())) as usize
}
