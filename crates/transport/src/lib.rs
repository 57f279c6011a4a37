//! Rendezvous, liveness and shared memory.
