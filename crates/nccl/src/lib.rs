//! NCCL's C interface, served by unisono.
