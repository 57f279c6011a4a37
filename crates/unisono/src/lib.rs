//! Fast, reproducible collectives for GPU and host memory.
