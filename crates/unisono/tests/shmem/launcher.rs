//! Compiles the tests' kernels against the device header, and runs them.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use unisono::Result;
use unisono::internal::open_gpu;
use unisono::shmem::{DeviceHandle, HEADERS, Heap};
use unisono_gpu::compiler::{self, Source};
use unisono_gpu::driver::{Architecture, Gpu, Kernel, Launch, Module, OwnedStream};

/// What every test kernel takes. Each says what its words are.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    pe: DeviceHandle,
    words: [u64; 8],
}

const PRELUDE: &str = "#include \"unisono/shmem.h\"
    using namespace unisono;
    using namespace unisono::shmem;
    struct Arguments { Pe pe; u64 words[8]; };";

pub fn compile(architecture: impl Into<Architecture>, text: &str) -> Vec<u8> {
    // PEs that are threads would otherwise all compile it at once.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    let headers = [HEADERS, &[("prelude.h", PRELUDE)]].concat();
    let source = Source { name: "test.cu", text, headers: &headers, defines: &[] };
    compiler::build(architecture, &source, compiler::default_cache().as_deref())
        .unwrap_or_else(|error| panic!("{error}"))
}

pub struct Launcher<'a> {
    pub heap: &'a Heap,
    pub handle: DeviceHandle,
    gpu: Gpu,
    stream: OwnedStream,
    kernels: HashMap<&'static str, Kernel>,
}

impl<'a> Launcher<'a> {
    /// Every PE calls it, since no kernel may wait while another is being loaded.
    pub fn new(heap: &'a Heap, text: &'static str) -> Self {
        let gpu = open_gpu(heap.device()).unwrap().expect("kernels need a GPU");
        let module = Module::load(&gpu, &compile(gpu.info().architecture, text)).unwrap();
        let names = text.split("UNISONO_KERNEL(").skip(1).filter_map(|rest| rest.split(',').next());
        let kernels = names.map(|name| (name, module.kernel(name).unwrap())).collect();
        heap.world().barrier().unwrap();
        Self {
            heap,
            handle: heap.device_handle().unwrap(),
            stream: OwnedStream::new(&gpu).unwrap(),
            gpu,
            kernels,
        }
    }

    /// Runs a kernel to its end, and gives the job's status.
    pub fn run(&self, name: &str, (blocks, threads): (u32, u32), words: &[u64]) -> Result<()> {
        let mut arguments = Arguments { pe: self.handle, words: [0; 8] };
        arguments.words[..words.len()].copy_from_slice(words);
        let (stream, launch) = (self.stream.handle(), Launch { blocks, threads, overlap: false });
        // SAFETY: the kernels take these arguments, and use only arrays that outlive this call.
        unsafe { self.gpu.launch(self.kernels[name], stream, launch, &arguments) }?;
        self.gpu.synchronize(stream)?;
        self.heap.status()
    }
}
