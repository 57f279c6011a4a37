//! Remembers collectives that have passed their checks, since programs repeat the same few.

use unisono_plan as plan;

use super::Call;

const ENTRIES: usize = 64;

/// Calls as they were given, each with its checked form.
pub(crate) struct Recent(Box<[Option<(Call, plan::Call)>; ENTRIES]>);

impl Recent {
    pub fn new() -> Self {
        Self(Box::new([None; ENTRIES]))
    }

    #[inline]
    pub fn get(&self, call: &Call) -> Option<&plan::Call> {
        self.0[index(call)].as_ref().filter(|(known, _)| known == call).map(|(_, checked)| checked)
    }

    pub fn insert(&mut self, call: &Call, checked: &plan::Call) {
        self.0[index(call)] = Some((*call, *checked));
    }
}

#[inline]
fn index(call: &Call) -> usize {
    let key = call.input.rotate_left(20) ^ call.output ^ call.count as u64;
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - ENTRIES.ilog2())) as usize
}
