//! Loads compiled kernels and launches them.

use std::ffi::{CStr, CString, c_void};

use bytemuck::Pod;
use unisono_bootstrap::Result;

use super::queues::Work;
use super::table::{self, Handle, call};
use super::vendor::by_vendor;
use super::{Gpu, Stream, device_error};

/// Compiled code on one GPU. It is never unloaded, since that would wait for running kernels.
#[derive(Debug)]
pub struct Module {
    gpu: Gpu,
    handle: Handle,
}

/// A kernel of a loaded module.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub(super) handle: Handle,
    registers: u32,
    pub(super) is_remote: bool,
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in each block.
    pub threads: u32,
    /// Lets it start before the previous kernel has ended, where the GPU can. It must then call
    /// `arch::await_previous_kernel` before it touches memory.
    pub overlap: bool,
}

impl Module {
    /// Loads what [`crate::compiler::build`] made. This waits for the GPU's running kernels.
    pub fn load(gpu: &Gpu, image: &[u8]) -> Result<Self> {
        let _entered = gpu.enter_relaxed()?;
        // The driver may read the image again when it loads a kernel lazily, and expects it aligned.
        let mut kept = vec![0u64; image.len() / 8 + 8];
        bytemuck::cast_slice_mut(&mut kept)[..image.len()].copy_from_slice(image);
        let mut handle = Handle::default();
        // SAFETY: the output is a live handle, and the image states its own length.
        unsafe { call!(gpu.api(), cuModuleLoadData(&mut handle, kept.as_ptr().cast())) }?;
        kept.leak();
        Ok(Self { gpu: gpu.clone(), handle })
    }

    /// Finds a kernel and finishes loading it, so that its first launch does not wait for other kernels.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let (api, _entered) = (self.gpu.api(), self.gpu.enter_relaxed()?);
        let symbol = CString::new(name).map_err(|_| device_error(format!("{name:?} is no kernel's name")))?;
        let (mut handle, mut registers) = (Handle::default(), 0);
        // SAFETY: the module is never unloaded, the name is a C string, and the outputs are live.
        unsafe {
            let found = (api.cuModuleGetFunction)(&mut handle, self.handle, symbol.as_ptr());
            api.check(&format!("cuModuleGetFunction for {name}"), found)?;
            by_vendor!(self.gpu.driver(), finish_loading(&self.gpu, handle))?;
            call!(api, cuFuncGetAttribute(&mut registers, table::FUNCTION_NUM_REGS, handle))?;
        }
        Ok(Kernel { handle, registers: registers as u32, is_remote: false })
    }
}

impl Kernel {
    /// Says whether it writes beyond its GPU. From Hopper on it then runs in a memory synchronisation domain of its
    /// own, so that its fences and those of the program's kernels do not wait for each other's writes.
    #[inline]
    pub fn remote(self, is_remote: bool) -> Self {
        Self { is_remote, ..self }
    }

    /// How many registers each thread uses.
    pub fn registers(&self) -> u32 {
        self.registers
    }
}

impl Gpu {
    /// The address and the size of a variable in a module that the program has loaded.
    ///
    /// # Safety
    /// `module` is a live `CUmodule` or `hipModule_t` of this GPU.
    pub unsafe fn variable(&self, module: *mut c_void, name: &CStr) -> Result<(u64, usize)> {
        let (api, _entered, mut address, mut bytes) = (self.api(), self.enter_relaxed()?, 0, 0);
        // SAFETY: the outputs are live, the name is a C string, and the caller vouches for the module.
        let found = unsafe {
            (api.cuModuleGetGlobal_v2)(&mut address, &mut bytes, Handle(module as usize), name.as_ptr())
        };
        api.check(&format!("cuModuleGetGlobal_v2 for {name:?}"), found).map(|()| (address, bytes))
    }

    /// Queues a kernel.
    ///
    /// # Safety
    /// `A` must have the layout of the kernel's one parameter, and the memory that the kernel touches must
    /// stay valid until it has run.
    #[inline]
    pub unsafe fn launch<A: Pod>(
        &self,
        kernel: Kernel,
        stream: Stream,
        launch: Launch,
        args: &A,
    ) -> Result<()> {
        let (_entered, parameter) = (self.enter()?, std::ptr::from_ref(args).cast());
        let _turn = self.turn(stream, Work::Kernel)?;
        // SAFETY: the caller vouches for the parameter.
        unsafe { by_vendor!(self.driver(), launch(self, kernel, stream, launch, parameter)) }
    }
}
