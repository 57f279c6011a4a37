//! One-sided communication: a symmetric heap that any PE reads and writes without its owner's help.
//!
//! A PE is a rank, a thread or a process. Each holds a [`Heap`], and all allocate [`Symmetric`] arrays together.
//!
//! ```
//! use unisono::Device;
//! use unisono::shmem::{Compare, Heap, Signal};
//!
//! let heap = Heap::from_env(Device::Host)?;
//! let (inbox, arrived) = (heap.allocate::<f32>(3)?, heap.allocate::<u64>(1)?);
//! let (context, next) = (heap.context(), (heap.pe() + 1) % heap.pes());
//!
//! context.put_signal(inbox.at(0), &[1.0, 2.0, 3.0], arrived.at(0), Signal::Add(1), next)?;
//! heap.wait_until(arrived.at(0), Compare::Equal, 1)?;
//! assert_eq!(inbox.to_vec()?, [1.0, 2.0, 3.0]);
//! # Ok::<(), unisono::Error>(())
//! ```
//!
//! Since a peer may write an array at any time, no reference into one is ever lent: its elements are plain data,
//! and are copied in and out. Accesses that nothing orders may see old, new or mixed bytes.

mod context;
mod heap;
#[doc(hidden)]
pub mod raw;
mod symmetric;
mod team;

pub use context::{Context, Integer, Signal, Strides, Update, Word};
pub use heap::{DeviceHandle, Heap, Options};
pub use symmetric::{Place, Symmetric};
pub use team::Team;
pub use unisono_gpu::one_sided::HEADERS;
pub use unisono_gpu::one_sided::layout::{Backend, Compare};
