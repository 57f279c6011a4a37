//! The exported functions, under NCCL's names.
//!
//! All the unsafe ones have one contract: each pointer is null or is what `include/nccl.h` asks for.

#![allow(non_snake_case)]

mod collectives;
mod configured;
mod device;
mod encryption;
mod init;
mod lifecycle;
mod memory;
mod norm;
mod one_sided;
mod parameters;
mod queries;
mod reductions;
mod regroup;
mod transfers;
mod unserved;
