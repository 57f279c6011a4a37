//! Shows a program more GPUs than the machine has. `unisono preload --gpus` loads it.
//!
//! It wraps those public functions of CUDA's runtime, CUDA's driver and NVML that take or give a device's number.
//! The program sees *shown* GPUs, and NVIDIA's libraries see the real *cards*. Shown GPUs on one card share its
//! primary context, so streams, events, modules and pointers need no translation.
//!
//! Each wrapper has the contract of the function that it wraps, and that is why its unsafe code is sound.

// The wrappers have NVIDIA's names, and all of their unsafe code rests on that contract.
#![allow(non_snake_case, clippy::undocumented_unsafe_blocks)]

mod devices;
mod loader;
mod memory;
mod numbers;
mod nvml;
mod view;
