//! Calls on untyped pointers, for memory and streams that belong to another library.
//!
//! Arguments are checked as in the typed interface, but keeping the memory alive is the caller's task.
//!
//! ```
//! use unisono::{Collective, Communicator, DType, Device, Op, raw};
//!
//! let communicator = Communicator::from_env(Device::Host)?;
//! let (input, mut output) = ([1i32, 2, 3], [0i32; 3]);
//! let (from, to) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
//! let call = raw::Call::collective(Collective::AllReduce, from, to, 3, DType::I32).op(Op::Max);
//! // SAFETY: both arrays have 3 elements, and a host call is complete when it returns.
//! unsafe { raw::submit(&communicator, &[call], &[]) }?;
//! assert_eq!(output, input);
//! # Ok::<(), unisono::Error>(())
//! ```

mod call;
mod check;
mod detour;
mod estimate;
pub(crate) mod fit;
mod memory;
mod norm;
mod plan;
mod reach;
mod recent;
mod registration;
mod submit;

pub use call::Call;
pub use check::check;
pub use estimate::estimate;
pub use memory::{Allocation, StreamHandle, copy, current_device, fill, register, synchronize};
pub use norm::RmsNorm;
pub use plan::{PlanName, plan_of, plans};
pub(crate) use reach::Reach;
pub(crate) use recent::Recent;
pub use registration::Registration;
pub use submit::{submit, submit_all};
