//! Builds the simulated driver and compiler in `simulator/`, and points a command at them.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;

use crate::setup::{once, prepend, repository, run, target};
use crate::tools;

const DRIVER: &str = "libcuda.so.1";
const COMPILER: &str = "libnvrtc.so.13";
const KERNEL_HEADER: &str = "include/unisono/arch/simulator.h";

const COMPILER_FLAGS: [&str; 12] = [
    "-std=c++20",
    "-O1",
    "-g1",
    "-Wall",
    // An entry point whose signature differs from NVIDIA's header has no declaration.
    "-Werror=missing-declarations",
    "-shared",
    "-fPIC",
    "-fno-semantic-interposition",
    "-pthread",
    "-Wl,-z,defs,-z,nodelete",
    "-Wl,-Bsymbolic",
    "-DUNISONO_SIMULATOR",
];

/// Only kernels are instrumented, so the sanitizer must not judge what the rest of the program does.
const SANITIZER_OPTIONS: &str = "halt_on_error=1 exitcode=66 ignore_interceptors_accesses=1 \
    intercept_tls_get_addr=0 detect_deadlocks=0 report_mutex_bugs=0 report_signal_unsafe=0 \
    report_thread_leaks=0 die_after_fork=0 atexit_sleep_ms=0";

/// A strict stand-in for CUDA, which runs the real kernels on the CPU.
///
/// Its cards have 8 multiprocessors and blocks of up to 128 threads. Cards 0 and 1 are joined by NVLink, as
/// are 2 and 3, with no peer access between pairs. It explains each refusal on standard error.
#[derive(Clone, Debug)]
pub struct Double {
    devices: usize,
    mps: bool,
    lossy_links: bool,
    mebibytes: u32,
    kernels: Kernels,
}

/// What changes the code that the simulated compiler makes.
#[derive(Clone, Debug, Hash)]
struct Kernels {
    wave: u32,
    sanitized: bool,
    plant: Plant,
}

#[derive(Clone, Debug, Default, Hash)]
struct Plant {
    file: String,
    from: String,
    to: String,
}

impl Default for Double {
    fn default() -> Self {
        Self {
            devices: 4,
            mps: false,
            lossy_links: false,
            mebibytes: 8 << 10,
            kernels: Kernels { wave: 32, sanitized: false, plant: Default::default() },
        }
    }
}

impl Double {
    /// Four cards with waves of 32 lanes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of cards, which may be 0.
    pub fn devices(self, devices: usize) -> Self {
        Self { devices, ..self }
    }

    /// Sets whether the cards say that they are under the Multi-Process Service.
    pub fn mps(self, mps: bool) -> Self {
        Self { mps, ..self }
    }

    /// Sets whether what a card writes to memory imported from another is lost, though peer access is advertised.
    pub fn lossy_links(self, lossy_links: bool) -> Self {
        Self { lossy_links, ..self }
    }

    /// Sets how much memory each card has.
    pub fn mebibytes(self, mebibytes: u32) -> Self {
        Self { mebibytes, ..self }
    }

    /// Sets the lanes in a wave: 32 or 64.
    pub fn wave(mut self, lanes: u32) -> Self {
        assert!(matches!(lanes, 32 | 64), "a wave has 32 or 64 lanes");
        self.kernels.wave = lanes;
        self
    }

    /// Runs under ThreadSanitizer: a race between the blocks or streams of one process ends it with status 66.
    pub fn sanitized(mut self, sanitized: bool) -> Self {
        self.kernels.sanitized = sanitized;
        self
    }

    /// Replaces `from` with `to` throughout each source and its headers. One that lacks it does not compile.
    pub fn plant(self, from: &str, to: &str) -> Self {
        self.plant_in("", from, to)
    }

    /// Plants only in the source or header of this name, and leaves programs without that file alone.
    pub fn plant_in(mut self, file: &str, from: &str, to: &str) -> Self {
        self.kernels.plant = Plant { file: file.into(), from: from.into(), to: to.into() };
        self
    }

    /// Makes the command, and whatever it starts, use this double.
    pub fn apply(&self, command: &mut Command) {
        prepend(command, "LD_LIBRARY_PATH", &self.directory());
        if command.get_envs().all(|(name, _)| name != "CUDA_VISIBLE_DEVICES") {
            command.env_remove("CUDA_VISIBLE_DEVICES");
        }
        command
            .env("XDG_CACHE_HOME", built().join("cache"))
            .env("SIMULATED_GPUS", self.devices.to_string())
            .env("SIMULATED_MPS", u8::from(self.mps).to_string())
            .env("SIMULATED_LOSSY_LINKS", u8::from(self.lossy_links).to_string())
            .env("SIMULATED_MEBIBYTES", self.mebibytes.to_string())
            .env("SIMULATED_WAVE", self.kernels.wave.to_string())
            .env("SIMULATED_PLANT_FILE", &self.kernels.plant.file)
            .env("SIMULATED_PLANT_FROM", &self.kernels.plant.from)
            .env("SIMULATED_PLANT_TO", &self.kernels.plant.to);
        if self.kernels.sanitized {
            let runtime = run(Command::new("g++").arg("-print-file-name=libtsan.so"));
            assert!(Path::new(&runtime).exists(), "g++ has no ThreadSanitizer; install its libtsan");
            prepend(command, "LD_PRELOAD", Path::new(&runtime));
            command.env("TSAN_OPTIONS", SANITIZER_OPTIONS);
        }
    }

    /// Runs the current test again with this double, as [`crate::rerun`] does: true only in the child.
    #[must_use]
    pub fn rerun(&self) -> bool {
        crate::rerun(|command| self.apply(command))
    }

    /// Runs the current test again with this double, as [`crate::rerun_output`] does: `None` in the child.
    #[must_use]
    pub fn rerun_output(&self) -> Option<Output> {
        crate::rerun_output(|command| self.apply(command))
    }

    /// Where its `libcuda.so.1` and `libnvrtc.so.13` are, for a C program to link with.
    ///
    /// The product's cache tells drivers apart by their paths, so each kind of kernel has a directory.
    pub fn directory(&self) -> PathBuf {
        let directory = built().join(fingerprint(&self.kernels));
        once(&directory, "linked", || {
            for file in [DRIVER, COMPILER, KERNEL_HEADER] {
                let link = directory.join(file);
                fs::create_dir_all(link.parent().expect("it is in a directory"))
                    .expect("target/ is writable");
                let _ = fs::remove_file(&link);
                fs::hard_link(built().join(file), link).expect("target/ supports hard links");
            }
        });
        directory
    }
}

fn fingerprint(value: &impl Hash) -> String {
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

/// The directory that holds the libraries for the sources as they are now.
fn built() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let (compiler, driver) = (files_in("simulator"), files_in("simulator/driver"));
        let headers = [KERNEL_HEADER, "include/unisono/arch.h", "include/unisono/arch/simulator_shmem.h"]
            .map(|header| repository().join(header));
        let inputs = compiler.iter().chain(&driver).chain(&headers);
        let contents: Vec<_> = inputs.map(|file| fs::read(file).expect("the sources are readable")).collect();
        let directory = target().join("simulator").join(fingerprint(&(contents, COMPILER_FLAGS)));
        once(&directory, "built", || {
            let header = directory.join(KERNEL_HEADER);
            fs::create_dir_all(header.parent().expect("it is in a directory")).expect("target/ is writable");
            fs::copy(&headers[0], header).expect("target/ is writable");
            std::thread::scope(|scope| {
                scope.spawn(|| compile_library(&directory, COMPILER, &compiler));
                compile_library(&directory, DRIVER, &driver);
            });
        });
        directory
    })
}

/// Compiles the sources as one unit, since most of the time goes into the headers that they share.
fn compile_library(directory: &Path, name: &str, files: &[PathBuf]) {
    let sources = files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "cc"));
    let unit = directory.join(format!("{name}.cc"));
    let includes: String = sources.map(|source| format!("#include \"{}\"\n", source.display())).collect();
    fs::write(&unit, includes).expect("target/ is writable");
    let mut command = Command::new("g++");
    command.args(COMPILER_FLAGS).arg(format!("-Wl,-soname,{name}"));
    command.arg("-I").arg(repository().join("include")).arg("-isystem").arg(&tools().cuda_include);
    run(command.arg(unit).arg("-o").arg(directory.join(name)).arg("-ldl"));
}
