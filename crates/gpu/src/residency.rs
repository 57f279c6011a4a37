//! Shares a GPU's multiprocessors among all the ranks that may be waiting on it at once.
//!
//! A block that waits keeps its multiprocessor. If waiting blocks could fill the card, the block that
//! they wait for might never start.

use std::{
    collections::HashMap,
    sync::{
        Arc, LazyLock, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
};

use crate::driver::Gpu;

#[derive(Default)]
struct Tenants {
    /// For each of this process's ranks on the GPU, how many processes its communicator has there.
    processes: Vec<u32>,
    blocks: Arc<AtomicU32>,
}

/// One rank's claim on its GPU.
pub struct Residency {
    gpu: Gpu,
    processes: u32,
    blocks: Arc<AtomicU32>,
}

fn tenants() -> MutexGuard<'static, HashMap<usize, Tenants>> {
    static TENANTS: LazyLock<Mutex<HashMap<usize, Tenants>>> = LazyLock::new(Mutex::default);
    TENANTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Other processes are taken to hold as many communicators as this one.
fn change(gpu: &Gpu, edit: impl FnOnce(&mut Vec<u32>)) -> Arc<AtomicU32> {
    let mut all = tenants();
    let Tenants { processes, blocks } = all.entry(gpu.ordinal()).or_default();
    edit(processes);
    let launches = processes.len() as u32 * processes.iter().max().unwrap_or(&0);
    blocks.store((gpu.info().multiprocessors / launches.max(1)).max(1), Ordering::Relaxed);
    blocks.clone()
}

impl Residency {
    /// `processes` is 0 for a rank that never waits for a peer.
    pub fn claim(gpu: &Gpu, processes: u32) -> Self {
        let blocks = change(gpu, |all| all.extend(Some(processes).filter(|&processes| processes > 0)));
        Self { gpu: gpu.clone(), processes, blocks }
    }

    /// The most blocks that a launch may take now.
    pub fn blocks(&self) -> u32 {
        self.blocks.load(Ordering::Relaxed)
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        change(&self.gpu, |all| {
            if let Some(own) = all.iter().position(|&processes| processes == self.processes) {
                all.swap_remove(own);
            }
        });
    }
}
