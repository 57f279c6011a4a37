//! A model of the memory that ranks share, in which loom sees every flag and every line of data.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use unisono_numeric::Sink;

pub const BYTES: usize = 512;

#[repr(align(64))]
struct Bytes([u8; BYTES]);

struct Memory {
    bytes: Box<Bytes>,
    /// Stand for the data in each line.
    lines: Vec<UnsafeCell<()>>,
    words: Vec<AtomicU64>,
}

// Loom runs all of a model's threads on the one that started it.
thread_local! {
    static MEMORY: RefCell<Option<Memory>> = const { RefCell::new(None) };
    /// A planted fault: every access that asks for this ordering is relaxed.
    pub static WEAKENED: Cell<Option<Ordering>> = const { Cell::new(None) };
}

#[derive(Default)]
pub struct Apart<T>(pub T);

#[derive(Default)]
pub struct AtomicU64(loom::sync::atomic::AtomicU64);

fn in_force(ordering: Ordering) -> Ordering {
    if WEAKENED.get() == Some(ordering) { Ordering::Relaxed } else { ordering }
}

impl AtomicU64 {
    pub fn load(&self, ordering: Ordering) -> u64 {
        self.0.load(in_force(ordering))
    }

    pub fn store(&self, value: u64, ordering: Ordering) {
        self.0.store(value, in_force(ordering));
    }
}

/// Zeroed memory for one run of a model, by its address. It replaces that of the run before.
pub fn fresh() -> usize {
    let lines = (0..BYTES / 64).map(|_| UnsafeCell::new(())).collect();
    let words = (0..BYTES / 8).map(|_| AtomicU64::default()).collect();
    MEMORY.with_borrow_mut(|memory| {
        memory.insert(Memory { bytes: Box::new(Bytes([0; BYTES])), lines, words }).bytes.0.as_mut_ptr()
            as usize
    })
}

/// The model, and where in it the address lies.
fn locate<'a>(address: *const u8) -> Option<(&'a Memory, usize)> {
    // SAFETY: it is replaced only between runs, when no thread of a model is left.
    let memory = unsafe { &*MEMORY.with_borrow(|memory| memory.as_ref().map(std::ptr::from_ref))? };
    let offset = (address as usize).wrapping_sub(memory.bytes.0.as_ptr() as usize);
    (offset < BYTES).then_some((memory, offset))
}

fn lines<'a>(address: *const u8, bytes: usize) -> &'a [UnsafeCell<()>] {
    locate(address).map_or(&[], |(memory, offset)| &memory.lines[offset / 64..(offset + bytes).div_ceil(64)])
}

pub unsafe fn word<'a>(address: *const u8) -> &'a AtomicU64 {
    let (memory, offset) = locate(address).expect("flags are in shared memory");
    &memory.words[offset / 8]
}

pub unsafe fn copy_nonoverlapping(from: *const u8, to: *mut u8, bytes: usize) {
    lines(from, bytes).iter().for_each(|line| line.with(|_| ()));
    lines(to, bytes).iter().for_each(|line| line.with_mut(|_| ()));
    // SAFETY: the caller's promise is passed on.
    unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) };
}

pub unsafe fn copy(from: *const u8, sinks: &[Sink], bytes: usize) {
    // SAFETY: the caller's promise is passed on.
    sinks.iter().for_each(|sink| unsafe { copy_nonoverlapping(from, sink.address, bytes) });
}
