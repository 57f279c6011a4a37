//! Calls the driver as an application does, past the wrappers.

use std::sync::LazyLock;

use libloading::Library;
use unisono_gpu::driver::Gpu;

pub const INVALID_CONTEXT: u32 = 201;
pub const CAPTURE_UNSUPPORTED: u32 = 900;

/// Calls a function whose arguments are all integers or pointers, and gives its status.
pub fn call<const N: usize>(name: &str, arguments: [u64; N]) -> u32 {
    // SAFETY: loading the double has no precondition.
    static DRIVER: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    let [a, b, c, d] = std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    // SAFETY: such arguments travel in registers, of which a function ignores those that it does not take.
    unsafe {
        DRIVER.get::<unsafe extern "C" fn(u64, u64, u64, u64) -> u32>(name.as_bytes()).unwrap()(a, b, c, d)
    }
}

pub fn output(word: &mut u64) -> u64 {
    std::ptr::from_mut(word) as u64
}

pub fn allocate_plain(gpu: &Gpu, bytes: u64) -> u64 {
    let (_entered, mut address) = (gpu.enter().unwrap(), 0);
    assert_eq!(call("cuMemAlloc_v2", [output(&mut address), bytes]), 0);
    address
}
