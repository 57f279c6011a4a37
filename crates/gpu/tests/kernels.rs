//! The real compiler accepts every kernel for every supported architecture.

use unisono_testkit::{real_nvrtc, rerun};

#[test]
fn every_kernel_compiles_for_ampere_hopper_and_blackwell() {
    if !rerun(real_nvrtc) {
        return;
    }
    for (architecture, traces) in [(80, true), (90, false), (100, false)] {
        let units = unisono_gpu::compile_all(architecture, traces).unwrap_or_else(|cause| panic!("{cause}"));
        assert!(units.iter().any(|(name, _)| name == "collectives.cu"));
        for (name, image) in units {
            assert!(image.starts_with(b"\x7fELF"), "{name} for sm_{architecture}");
        }
    }
}

#[test]
fn the_kernel_that_multicasts_compiles_for_hopper() {
    if rerun(real_nvrtc) {
        assert!(
            unisono_gpu::compile_multicast(90)
                .unwrap_or_else(|cause| panic!("{cause}"))
                .starts_with(b"\x7fELF")
        );
    }
}
