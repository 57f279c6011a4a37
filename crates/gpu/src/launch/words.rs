//! A launch's work, as the words that its blocks copy to shared memory.

use bytemuck::Pod;

/// Appends values of whole words, and gives where they begin.
pub fn append<T: Pod>(words: &mut Vec<u64>, values: impl IntoIterator<Item = T>) -> usize {
    let start = words.len();
    for value in values {
        words.extend(bytemuck::bytes_of(&value).chunks_exact(8).map(bytemuck::pod_read_unaligned::<u64>));
    }
    start
}
