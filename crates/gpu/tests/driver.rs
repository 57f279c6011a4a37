//! What the driver layer does with no driver. The testkit's tests run the rest of it on the double.

use unisono_gpu::driver::Vendor;

#[test]
fn a_missing_driver_is_an_error_that_says_what_to_do() {
    // SAFETY: loading NVIDIA's driver has no precondition.
    let is_installed = unsafe { libloading::Library::new("libcuda.so.1") }.is_ok();
    let asks_for_it =
        Vendor::Cuda.open(0).is_err_and(|error| error.to_string().contains("driver was not found"));
    assert_eq!(asks_for_it, !is_installed);
}
