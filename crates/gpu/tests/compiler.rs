//! Compiles with NVIDIA's own NVRTC, which needs no GPU.

use std::path::Path;
use std::process::Command;

use unisono_gpu::compiler::{Source, build, default_cache};
use unisono_testkit::{real_nvrtc, rerun, tools};

const SOURCE: Source = Source {
    name: "store.cu",
    text: r#"
        #include "unisono/arch.h"
        #ifndef VALUE
        #define VALUE 1
        #endif
        struct Args { unisono::u64 to; };
        UNISONO_KERNEL(store, Args, 32) { unisono::arch::store_release(args.to, VALUE); }
    "#,
    headers: &[
        ("unisono/arch.h", include_str!("../../../include/unisono/arch.h")),
        ("unisono/arch/cuda.h", include_str!("../../../include/unisono/arch/cuda.h")),
    ],
    defines: &[],
};

fn nvrtc_is_loaded() -> bool {
    std::fs::read_to_string("/proc/self/maps").unwrap().contains("libnvrtc")
}

fn forget_installations(command: &mut Command) {
    for variable in ["LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"] {
        command.env_remove(variable);
    }
}

#[test]
fn threads_compile_for_each_architecture_together() {
    if !rerun(real_nvrtc) {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    let cache = Some(cache.path());
    let threads = std::thread::scope(|scope| {
        [80, 90, 100]
            .map(|architecture| scope.spawn(move || build(architecture, &SOURCE, cache)))
            .map(|t| t.join())
    });
    let codes = threads.map(|code| code.unwrap().unwrap());
    assert!(codes.iter().all(|code| code.starts_with(b"\x7fELF")));
    assert!(codes[0] != codes[1] && codes[1] != codes[2]);
    assert_ne!(build(90, &Source { defines: &["VALUE=2".into()], ..SOURCE }, cache).unwrap(), codes[1]);
}

#[test]
fn a_changed_header_is_compiled_again_and_its_error_is_quoted() {
    if !rerun(real_nvrtc) {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    build(90, &SOURCE, Some(cache.path())).unwrap();
    let headers = [SOURCE.headers[0], (SOURCE.headers[1].0, "#error planted")];
    let error =
        build(90, &Source { headers: &headers, ..SOURCE }, Some(cache.path())).unwrap_err().to_string();
    assert!(error.contains("store.cu") && error.contains("planted"), "{error}");
    assert!(build(7, &SOURCE, None).unwrap_err().to_string().contains("architecture"));
}

#[test]
fn a_warm_cache_does_not_load_the_compiler() {
    let home = tempfile::tempdir().unwrap();
    for is_warm in [false, true] {
        let inside = rerun(|command| {
            real_nvrtc(command);
            command.env("XDG_CACHE_HOME", home.path()).env("WARM", is_warm.to_string());
        });
        if inside {
            build(90, &SOURCE, default_cache().as_deref()).unwrap();
            return assert_eq!(nvrtc_is_loaded(), std::env::var("WARM").unwrap() == "false");
        }
    }
    assert!(home.path().join("unisono/kernels").is_dir());
}

#[test]
fn the_compiler_is_found_off_the_loaders_path() {
    let places = [
        ("CUDA_HOME", tools().cuda_libraries.parent().unwrap().to_owned()),
        ("VIRTUAL_ENV", tools().environment.clone()),
        ("LD_PRELOAD", tools().cuda_libraries.join("libcudart.so.13")),
    ];
    for (variable, place) in places {
        let inside = rerun(|command| {
            forget_installations(command);
            command.env(variable, place);
        });
        if inside {
            return assert!(build(90, &SOURCE, None).unwrap().starts_with(b"\x7fELF"));
        }
    }
}

#[test]
fn a_missing_compiler_says_how_to_get_one() {
    if !rerun(forget_installations) {
        return;
    }
    match build(90, &SOURCE, Some(Path::new("/dev/null/cache"))) {
        Ok(_) => assert!(nvrtc_is_loaded(), "only a system-wide toolkit can have compiled it"),
        Err(error) => assert!(error.to_string().contains("pip install nvidia-cuda-nvrtc"), "{error}"),
    }
}
