//! Builds the libraries in `simulator/`. HIP's are linked from CUDA's code and a layer of their own.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::setup::{once, repository, run, target};
use crate::tools::wheel;
use crate::{hip_include, tools};

/// What kernels include without their program's bringing it.
pub const KERNEL_HEADERS: [&str; 2] = ["include/unisono/arch/simulator.h", "include/unisono/arch/lanes.h"];

const CUDA: [&str; 2] = ["libcuda.so.1", "libnvrtc.so.13"];
const HIP: [&str; 2] = ["libamdhip64.so.7", "libhiprtc.so.7"];

const COMPILER_FLAGS: [&str; 10] = [
    "-std=c++20",
    "-O1",
    "-g1",
    "-Wall",
    // An entry point whose signature differs from the vendor's header has no declaration.
    "-Werror=missing-declarations",
    "-fPIC",
    "-fno-semantic-interposition",
    "-pthread",
    "-DUNISONO_SIMULATOR",
    "-D__HIP_PLATFORM_AMD__",
];
const LINKER_FLAGS: [&str; 4] = ["-shared", "-pthread", "-Wl,-z,defs,-z,nodelete", "-Wl,-Bsymbolic"];

pub fn fingerprint(value: &impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn files_in(directory: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(repository().join(directory)).expect("the checkout has the simulator");
    let mut files: Vec<_> =
        entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    files.sort();
    files
}

/// The directory for what is made from the sources as they are now.
pub fn built() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let shared = ["include/unisono/arch.h", "include/unisono/arch/simulator_shmem.h"];
        let headers = KERNEL_HEADERS.iter().chain(&shared).map(|header| repository().join(header));
        let inputs = ["simulator", "simulator/driver", "simulator/hip", "simulator/machine"]
            .into_iter()
            .flat_map(files_in);
        let read = |file| fs::read(file).expect("the sources are readable");
        let contents: Vec<_> = inputs.chain(headers).map(read).collect();
        target().join("simulator").join(fingerprint(&(contents, COMPILER_FLAGS, LINKER_FLAGS)))
    })
}

/// Builds a vendor's driver and compiler in [`built`], and gives their names.
pub fn libraries(hip: bool) -> [&'static str; 2] {
    let one = |file| vec![repository().join("simulator").join(file)];
    once(built(), "built", || {
        for header in KERNEL_HEADERS {
            let copy = built().join(header);
            fs::create_dir_all(copy.parent().expect("it is in a directory")).expect("target/ is writable");
            fs::copy(repository().join(header), copy).expect("target/ is writable");
        }
        std::thread::scope(|scope| {
            scope.spawn(|| link(CUDA[1], &[compile(CUDA[1], &one("nvrtc.cc"), None)], None));
            link(CUDA[0], &[compile(CUDA[0], &files_in("simulator/driver"), None)], None);
        });
    });
    if !hip {
        return CUDA;
    }
    once(&built().join("hip"), "built", || {
        let exports = repository().join("simulator/hip/exports.map");
        let layer = |which: usize, files: &[PathBuf], release| {
            let own = compile(HIP[which], files, Some(&hip_include(release)));
            link(HIP[which], &[own, object(CUDA[which])], Some(&exports));
        };
        std::thread::scope(|scope| {
            scope.spawn(|| layer(1, &one("hiprtc.cc"), 6));
            layer(0, &files_in("simulator/hip"), 7);
        });
    });
    HIP
}

/// Builds the stand-ins for NVML and for sysfs, and gives their paths.
pub fn machine_libraries() -> [PathBuf; 2] {
    let libraries = [("machine/libnvidia-ml.so.1", "nvml.cc"), ("machine/libsysfs.so", "sysfs.cc")];
    once(&built().join("machine"), "built", || {
        let headers = wheel("nvidia-nvml-dev", "13.0.87").join("nvidia/cu13/include");
        for (library, source) in libraries {
            let source = repository().join("simulator/machine").join(source);
            link(library, &[compile(library, &[source], Some(&headers))], None);
        }
    });
    libraries.map(|(library, _)| built().join(library))
}

fn object(library: &str) -> PathBuf {
    built().join(format!("{library}.o"))
}

/// Compiles the sources as one unit, since most of the time goes into the headers that they share.
fn compile(library: &str, files: &[PathBuf], more_headers: Option<&Path>) -> PathBuf {
    let sources = files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "cc"));
    let unit = built().join(format!("{library}.cc"));
    let includes: String = sources.map(|source| format!("#include \"{}\"\n", source.display())).collect();
    fs::write(&unit, includes).expect("target/ is writable");
    let mut command = Command::new("g++");
    command.args(COMPILER_FLAGS).arg("-I").arg(repository().join("include"));
    for headers in more_headers.into_iter().chain([tools().cuda_include.as_path()]) {
        command.arg("-isystem").arg(headers);
    }
    run(command.arg("-c").arg(unit).arg("-o").arg(object(library)));
    object(library)
}

fn link(library: &str, objects: &[PathBuf], exports: Option<&Path>) {
    let mut command = Command::new("g++");
    command.args(LINKER_FLAGS).arg(format!("-Wl,-soname,{}", library.trim_start_matches("machine/")));
    command.args(exports.map(|exports| format!("-Wl,--version-script={}", exports.display())));
    run(command.args(objects).arg("-o").arg(built().join(library)).arg("-ldl"));
}
