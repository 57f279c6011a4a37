//! Element types, operators, reduction loops and exact test data.

mod dtype;
mod element;
pub mod exact;
mod loops;
mod minifloat;
mod names;
pub mod norm;
mod op;
pub mod prefetch;
mod reference;

pub use dtype::DType;
pub use element::{Element, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz};
pub use half::{bf16, f16};
pub use loops::{
    MAX_SOURCES, Reduction, Sink, Source, copy, copy_from_peer, copy_long, reduce, streams_poorly,
};
pub use names::UnknownName;
pub use op::Op;
