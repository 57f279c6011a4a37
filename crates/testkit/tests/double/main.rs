//! Tests the driver's wrappers on the double, and that the double is as strict as it claims.

mod bench;
mod capture;
mod devices;
mod hip;
mod kernels;
mod memory;
mod races;
mod raw;
