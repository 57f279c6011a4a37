//! Symmetric memory: where it lies, and how it is handed out.

mod allocation;
pub(crate) mod allocator;
pub(crate) mod regions;
pub(crate) mod size;
