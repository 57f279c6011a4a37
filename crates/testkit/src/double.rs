//! Points a command at the simulated driver and compiler in `simulator/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use crate::setup::{once, prepend, run};
use crate::simulator::{KERNEL_HEADERS, built, fingerprint, libraries};
use crate::{Machine, hip_include, repository, tools};

/// Only kernels are instrumented, so the sanitizer must not judge what the rest of the program does.
const SANITIZER_OPTIONS: &str = "halt_on_error=1 exitcode=66 ignore_interceptors_accesses=1 \
    intercept_tls_get_addr=0 detect_deadlocks=0 report_mutex_bugs=0 report_signal_unsafe=0 \
    report_thread_leaks=0 die_after_fork=0 atexit_sleep_ms=0";

/// A strict stand-in for CUDA or HIP, which runs the real kernels on the CPU.
///
/// Its cards have 8 multiprocessors, each of which holds one of a kernel's largest blocks, or two of half that size. Cards 0 and 1 are joined by NVLink or xGMI, as
/// are 2 and 3, with no peer access between pairs and neither NVML nor sysfs, unless they are in a [`Machine`]. It explains each refusal on standard error.
#[derive(Clone, Debug)]
pub struct Double {
    devices: usize,
    mps: bool,
    lossy_links: bool,
    mebibytes: u32,
    fine_grain: &'static str,
    machine: Option<Machine>,
    has_nvml: bool,
    has_sysfs: bool,
    kernels: Kernels,
}

/// What changes the code that the simulated compiler makes.
#[derive(Clone, Debug, Hash)]
struct Kernels {
    /// The processor, if the cards are AMD's.
    target: Option<&'static str>,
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
            fine_grain: "",
            machine: None,
            has_nvml: true,
            has_sysfs: true,
            kernels: Kernels { target: None, wave: 32, sanitized: false, plant: Default::default() },
        }
    }
}

impl Double {
    /// Four cards with waves of 32 lanes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Four AMD cards of this processor, such as `gfx942`, behind HIP. Only `gfx1100` has waves of 32.
    ///
    /// Cards of several, such as `gfx942,gfx950`, can be opened but run no kernel.
    pub fn hip(target: &'static str) -> Self {
        let mut double = Self::new().wave(if target == "gfx1100" { 32 } else { 64 });
        double.kernels.target = Some(target);
        double
    }

    /// Makes all of HIP's device memory coarse-grained. Honest cards say so, and others do not.
    pub fn only_coarse_memory(self, is_honest: bool) -> Self {
        Self { fine_grain: if is_honest { "absent" } else { "ignored" }, ..self }
    }

    /// Takes the cards of a machine, with its links.
    pub fn machine(self, machine: Machine) -> Self {
        Self { machine: Some(machine), devices: machine.cards(), ..self }
    }

    /// Hides the machine's NVML, as a container may.
    pub fn without_nvml(self) -> Self {
        Self { has_nvml: false, ..self }
    }

    /// Hides the machine's sysfs.
    pub fn without_sysfs(self) -> Self {
        Self { has_sysfs: false, ..self }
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
        let mut variables = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"];
        variables.rotate_left(self.kernels.target.is_some().into());
        if command.get_envs().all(|(name, _)| name != variables[0]) {
            command.env_remove(variables[0]);
        }
        command
            .env(variables[1], "-1")
            .envs(self.kernels.target.map(|target| ("SIMULATED_TARGET", target)))
            .env("SIMULATED_FINE_GRAIN", self.fine_grain)
            .env("XDG_CACHE_HOME", built().join("cache"))
            .env("SIMULATED_GPUS", self.devices.to_string())
            .env("SIMULATED_MPS", u8::from(self.mps).to_string())
            .env("SIMULATED_LOSSY_LINKS", u8::from(self.lossy_links).to_string())
            .env("SIMULATED_MEBIBYTES", self.mebibytes.to_string())
            .env("SIMULATED_WAVE", self.kernels.wave.to_string())
            .env("SIMULATED_PLANT_FILE", &self.kernels.plant.file)
            .env("SIMULATED_PLANT_FROM", &self.kernels.plant.from)
            .env("SIMULATED_PLANT_TO", &self.kernels.plant.to);
        self.machine.inspect(|machine| machine.apply(command, self.has_nvml, self.has_sysfs));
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

    /// What a C compiler needs for a program that calls CUDA's driver and NVRTC. On HIP those names lead to HIP's.
    pub fn c_options(&self) -> Vec<String> {
        let path = |path: &Path| path.display().to_string();
        let mut options = match self.kernels.target {
            None => vec!["-isystem".into(), path(&tools().cuda_include)],
            Some(_) => {
                let (names, headers) = (repository().join("simulator/hip/as_cuda"), hip_include(6));
                ["-D__HIP_PLATFORM_AMD__", "-isystem", &path(&names), "-isystem", &path(&headers)]
                    .map(String::from)
                    .into()
            }
        };
        options
            .extend(libraries(self.kernels.target.is_some()).map(|name| path(&self.directory().join(name))));
        options
    }

    /// Where its `libcuda.so.1` and `libnvrtc.so.13` are, or its `libamdhip64.so.7` and `libhiprtc.so.7`, for a C
    /// program to link with.
    ///
    /// The product's cache tells drivers apart by their paths, so each kind of kernel has a directory.
    pub fn directory(&self) -> PathBuf {
        let directory = built().join(fingerprint(&self.kernels));
        once(&directory, "linked", || {
            let [driver, compiler] = libraries(self.kernels.target.is_some());
            let files = [driver, compiler].into_iter().chain(KERNEL_HEADERS).map(|file| (file, file));
            for (file, name) in files.chain([(driver, "driver")]) {
                let link = directory.join(name);
                fs::create_dir_all(link.parent().expect("it is in a directory"))
                    .expect("target/ is writable");
                let _ = fs::remove_file(&link);
                fs::hard_link(built().join(file), link).expect("target/ supports hard links");
            }
        });
        directory
    }
}
