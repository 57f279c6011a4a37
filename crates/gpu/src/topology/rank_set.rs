//! Sets of ranks as kernels hold them: a word with a bit for each.

pub fn of(ranks: impl IntoIterator<Item = usize>) -> u64 {
    ranks.into_iter().fold(0, |set, rank| set | 1 << rank)
}

pub fn members(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let rank = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(rank)
    })
}
