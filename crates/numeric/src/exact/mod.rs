//! Test data whose reduction every rank can check bit for bit, with no reference run and no communication.
//!
//! ```
//! use unisono_numeric::{DType, Op, exact::Pattern};
//!
//! let pattern = Pattern::exact(DType::F32, Op::Sum, 3, 42);
//! let mut sums = [0f32; 100];
//! for rank in 0..3 {
//!     let mut input = [0f32; 100];
//!     pattern.input(rank).fill(bytemuck::cast_slice_mut(&mut input));
//!     sums.iter_mut().zip(input).for_each(|(sum, term)| *sum += term);
//! }
//! assert_eq!(pattern.reduced().check(bytemuck::cast_slice(&sums)).wrong, 0);
//! ```

#![cfg_attr(not(test), forbid(unsafe_code))]

mod arbitrary;
mod format;
mod pattern;
mod random;
mod recipe;
mod rules;
#[cfg(test)]
mod tests;
mod values;

pub use pattern::Pattern;
#[doc(hidden)]
pub use recipe::KernelArgs;
pub use values::{Mismatch, Values, Verdict};
