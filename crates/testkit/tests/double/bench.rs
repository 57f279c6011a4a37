//! One simulated GPU with the test kernels loaded, and a stream.

use std::fmt::{Debug, Display};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use unisono_gpu::compiler::{Source, build, default_cache};
use unisono_gpu::driver::{DeviceMemory, Gpu, Kernel, Launch, Module, OwnedStream, PinnedMemory, Stream};

pub const SOURCE: Source = Source {
    name: "kernels.cu",
    text: include_str!("kernels.cu"),
    headers: &[("unisono/arch.h", include_str!("../../../../include/unisono/arch.h"))],
    defines: &[],
};

/// Long enough for work that wrongly did not wait to have run.
pub const A_WHILE: Duration = Duration::from_millis(100);

pub struct Bench {
    pub gpu: Gpu,
    pub stream: Stream,
    module: Module,
    _stream: OwnedStream,
}

impl Bench {
    pub fn on(ordinal: usize) -> Self {
        let gpu = Gpu::open(ordinal).unwrap();
        let code = build(gpu.info().architecture, &SOURCE, default_cache().as_deref()).unwrap();
        let stream = OwnedStream::new(&gpu).unwrap();
        Self { module: Module::load(&gpu, &code).unwrap(), stream: stream.handle(), _stream: stream, gpu }
    }

    pub fn kernel(&self, name: &str) -> Kernel {
        self.module.kernel(name).unwrap()
    }

    pub fn launch(
        &self,
        kernel: Kernel,
        stream: Stream,
        shape: Launch,
        args: [u64; 3],
    ) -> Result<(), String> {
        // SAFETY: every test kernel takes three words, and the simulator checks each access.
        unsafe { self.gpu.launch(kernel, stream, shape, &args) }.map_err(|error| error.to_string())
    }

    /// Queues a kernel on the bench's stream.
    pub fn start(&self, name: &str, blocks: u32, threads: u32, args: [u64; 3]) {
        self.launch(self.kernel(name), self.stream, grid(blocks, threads), args).unwrap();
    }

    pub fn finish(&self) -> Result<(), String> {
        self.gpu.synchronize(self.stream).map_err(|error| error.to_string())
    }

    pub fn zeros(&self, words: usize) -> DeviceMemory {
        let memory = DeviceMemory::allocate(&self.gpu, words * 8).unwrap();
        self.gpu.fill(self.stream, memory.address(), 0, memory.len()).unwrap();
        self.finish().unwrap();
        memory
    }

    pub fn read<const N: usize>(&self, address: u64) -> [u64; N] {
        let mut words = [0; N];
        self.gpu.copy(self.stream, words.as_mut_ptr() as u64, address, N * 8).unwrap();
        self.finish().unwrap();
        words
    }
}

pub fn grid(blocks: u32, threads: u32) -> Launch {
    Launch { blocks, threads, overlap: false }
}

/// A word that the host and kernels share.
pub struct HostWord(PinnedMemory);

impl HostWord {
    pub fn new(gpu: &Gpu) -> Self {
        Self(PinnedMemory::allocate(gpu, 8).unwrap())
    }

    pub fn address(&self) -> u64 {
        self.0.address()
    }

    pub fn get(&self) -> u64 {
        self.atomic().load(Ordering::Acquire)
    }

    pub fn set(&self, value: u64) {
        self.atomic().store(value, Ordering::Release);
    }

    fn atomic(&self) -> &AtomicU64 {
        // SAFETY: the memory is aligned, and lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.0.host().cast()) }
    }
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, impl Display>, expected: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(expected), "expected {expected}, but got: {error}");
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}
