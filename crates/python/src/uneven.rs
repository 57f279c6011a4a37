//! Collectives whose parts differ in length, as groups of broadcasts or of transfers.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use unisono::Collective;
use unisono::internal::{check_counts, check_len};
use unisono::raw::Call;

use crate::array::{Argument, Array};
use crate::collectives::Collectives;
use crate::errors::{exception, natural};
use crate::rank::{Batch, Rank};

type Object<'py> = Bound<'py, PyAny>;

/// How many elements each rank's part has.
pub struct Counts(Vec<usize>);

impl FromPyObject<'_, '_> for Counts {
    type Error = PyErr;

    fn extract(counts: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        counts
            .try_iter()?
            .map(|count| natural("a count", count?.extract()?))
            .collect::<PyResult<_>>()
            .map(Self)
    }
}

impl Counts {
    pub fn total(&self) -> usize {
        self.0.iter().fold(0, |total, &count| total.saturating_add(count))
    }

    /// Checks that they cut up an array of this length, and gives this rank's.
    pub fn check(&self, rank: &Rank, call: Collective, name: &str, len: usize) -> PyResult<usize> {
        check_counts(&*rank.member.get()?, call, name, &self.0, len).map_err(exception)?;
        Ok(self.0[rank.number])
    }

    /// Each rank, with the start and the length of its part.
    fn parts(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        self.0.iter().enumerate().scan(0, |end, (rank, &count)| {
            *end += count;
            Some((rank, *end - count, count))
        })
    }

    /// Checks this rank's part against the whole, and says whether it lies at its place in that.
    fn check_part(&self, rank: &Rank, call: Collective, part: &Array, whole: &Array) -> PyResult<bool> {
        let [part_name, whole_name] = names(call);
        let argument = Argument { call: &call, name: whole_name };
        argument.check_elements(whole, part.elements)?;
        let count = self.check(rank, call, whole_name, whole.len)?;
        check_len(rank.number, call, part_name, part.len, count).map_err(exception)?;
        let is_in_place = part.at(0) == whole.at(self.0[..rank.number].iter().sum());
        if !is_in_place && part.overlaps(whole) {
            return Err(argument
                .error::<PyValueError>(format_args!("overlaps the {part_name} without being in place")));
        }
        Ok(is_in_place)
    }
}

/// What the call names a rank's part, and the whole.
fn names(call: Collective) -> [&'static str; 2] {
    if call == Collective::Scatter { ["output", "input"] } else { ["input", "output"] }
}

pub fn all_gather(on: &Collectives, input: &Object, output: &Object, counts: &Counts) -> PyResult<Batch> {
    let call = Collective::AllGather;
    let (part, whole) =
        (on.borrow_any(&call, "input", input, false)?, on.borrow_any(&call, "output", output, true)?);
    counts.check_part(&on.rank, call, &part, &whole)?;
    let broadcast = |(root, start, count)| {
        let (to, elements) = (whole.at(start), whole.elements);
        let from = if root == on.rank.number { part.at(0) } else { to };
        Call::collective(Collective::Broadcast, from, to, count * elements.width(), elements.dtype())
            .root(root)
    };
    Ok(Batch { calls: counts.parts().map(broadcast).collect(), arrays: vec![part, whole] })
}

/// A gather or a scatter. Only the root has the whole.
pub fn rooted(
    on: &Collectives,
    call: Collective,
    part: &Object,
    whole: Option<&Object>,
    counts: &Counts,
    root: i64,
) -> PyResult<Batch> {
    let (rank, is_gather, [part_name, whole_name]) = (&*on.rank, call == Collective::Gather, names(call));
    let (root, part) = (natural("the root", root)?, on.borrow_any(&call, part_name, part, !is_gather)?);
    let own = transfer(is_gather, &part, 0, part.len, root);
    let Some(whole) = whole else {
        let count = counts.check(rank, call, whole_name, counts.total())?;
        check_len(rank.number, call, part_name, part.len, count).map_err(exception)?;
        return Ok(Batch { calls: vec![own], arrays: vec![part] });
    };
    let whole = on.borrow_any(&call, whole_name, whole, is_gather)?;
    let is_in_place = counts.check_part(rank, call, &part, &whole)?;
    let moved = counts.parts().filter(|&(peer, ..)| !is_in_place || peer != root);
    let calls = moved.map(|(peer, start, count)| transfer(!is_gather, &whole, start, count, peer));
    Ok(Batch { calls: calls.chain((!is_in_place).then_some(own)).collect(), arrays: vec![part, whole] })
}

pub fn all_to_all(
    on: &Collectives,
    input: &Object,
    input_counts: &Counts,
    output: &Object,
    output_counts: &Counts,
) -> PyResult<Batch> {
    let call = Collective::AllToAll;
    let (from, to) =
        (on.borrow_any(&call, "input", input, false)?, on.borrow_any(&call, "output", output, true)?);
    let argument = Argument { call: &call, name: "output" };
    argument.check_elements(&to, from.elements)?;
    if from.overlaps(&to) {
        return Err(argument.error::<PyValueError>("overlaps the input"));
    }
    input_counts.check(&on.rank, call, "input", from.len)?;
    output_counts.check(&on.rank, call, "output", to.len)?;
    let sends = input_counts.parts().map(|(peer, start, count)| transfer(true, &from, start, count, peer));
    let receives = output_counts.parts().map(|(peer, start, count)| transfer(false, &to, start, count, peer));
    Ok(Batch { calls: sends.chain(receives).collect(), arrays: vec![from, to] })
}

pub fn transfer(is_send: bool, array: &Array, start: usize, len: usize, peer: usize) -> Call {
    let (address, count, dtype) = (array.at(start), len * array.elements.width(), array.elements.dtype());
    if is_send { Call::send(address, count, dtype, peer) } else { Call::receive(address, count, dtype, peer) }
}
