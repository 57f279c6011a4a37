//! Opens NVIDIA's run-time compiler and calls it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::sync::OnceLock;

use libloading::Library;
use unisono_transport::Result;

use super::{Source, search};
use crate::driver::{self, device_error, library_containing};

type Status = u32;
const SUCCESS: Status = 0;
type Program = *mut c_void;
type Strings = *const *const c_char;

/// The pair of functions that give the length of a program's output and then its bytes.
struct Output {
    size: unsafe extern "C" fn(Program, *mut usize) -> Status,
    read: unsafe extern "C" fn(Program, *mut u8) -> Status,
}

struct Nvrtc {
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, i32, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(Program, i32, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    error_name: unsafe extern "C" fn(Status) -> *const c_char,
    log: Output,
    code: Output,
    version: (i32, i32),
    _libraries: (Library, Option<Library>),
}

/// Results must have the host's bits, so nothing may be fused, flushed or approximated.
pub fn options(architecture: u32, defines: &[String]) -> Vec<String> {
    let fixed = [
        "--std=c++17",
        "--fmad=false",
        "-default-device",
        "--ftz=false",
        "--prec-div=true",
        "--prec-sqrt=true",
    ];
    let mut options = vec![format!("--gpu-architecture=sm_{architecture}")];
    options.extend(fixed.map(String::from));
    options.extend(defines.iter().map(|define| format!("-D{define}")));
    options
}

pub fn compile(source: &Source, options: &[String]) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::get()?;
    let unit = CStrings::new([source.text, source.name])?;
    let names = CStrings::new(source.headers.iter().map(|header| header.0))?;
    let texts = CStrings::new(source.headers.iter().map(|header| header.1))?;
    let on_all_cores = (nvrtc.version >= (12, 1)).then_some("--split-compile=0");
    let options = CStrings::new(options.iter().map(String::as_str).chain(on_all_cores))?;
    let mut program = std::ptr::null_mut();
    // SAFETY: the strings outlive the program, each array has the stated length, and the program is used
    // only between its creation and its destruction.
    unsafe {
        let (text, name) = (unit.pointers[0], unit.pointers[1]);
        let status = (nvrtc.create)(&mut program, text, name, names.count(), texts.array(), names.array());
        nvrtc.check("nvrtcCreateProgram", status)?;
        let status = (nvrtc.compile)(program, options.count(), options.array());
        let outcome = if status == SUCCESS {
            nvrtc.fetch("nvrtcGetCUBIN", &nvrtc.code, program)
        } else {
            let log = nvrtc.fetch("nvrtcGetProgramLog", &nvrtc.log, program).unwrap_or_default();
            let (major, minor) = nvrtc.version;
            Err(device_error(format!(
                "NVRTC {major}.{minor} could not compile {} ({}):\n{}",
                source.name,
                nvrtc.name_of(status),
                String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])
            )))
        };
        (nvrtc.destroy)(&mut program);
        outcome
    }
}

impl Nvrtc {
    fn get() -> Result<&'static Nvrtc> {
        static NVRTC: OnceLock<std::result::Result<Nvrtc, String>> = OnceLock::new();
        NVRTC.get_or_init(Self::find).as_ref().map_err(device_error)
    }

    fn find() -> std::result::Result<Nvrtc, String> {
        let driver = driver::identity().map(|driver| driver.version);
        let runs_here = |nvrtc: &Nvrtc| {
            let major = nvrtc.version.0 as u32;
            major >= 12 && driver.is_none_or(|driver| driver / 1000 >= major)
        };
        let found =
            search::candidates(driver).into_iter().filter_map(|path| Self::open(&path).ok()).find(runs_here);
        found.ok_or_else(|| {
            let (library, package) = match driver {
                Some(..13000) => ("libnvrtc.so.12", "nvidia-cuda-nvrtc-cu12"),
                _ => ("libnvrtc.so.13 or .12", "nvidia-cuda-nvrtc"),
            };
            format!(
                "NVRTC, CUDA's run-time compiler ({library}), was not found; run `pip install {package}` in an \
                 activated environment, set CUDA_HOME to a CUDA toolkit, or add its directory to LD_LIBRARY_PATH"
            )
        })
    }

    fn open(path: &Path) -> std::result::Result<Nvrtc, libloading::Error> {
        // SAFETY: loading NVRTC has no precondition, the signatures are those of nvrtc.h, and the table
        // keeps the library loaded.
        unsafe {
            let library = Library::new(path)?;
            let get_version: unsafe extern "C" fn(*mut i32, *mut i32) -> Status =
                *library.get(b"nvrtcVersion")?;
            let (mut major, mut minor) = (0, 0);
            get_version(&mut major, &mut minor);
            // NVRTC asks the loader for its built-ins by name, and does not look beside itself.
            let builtins = library_containing(get_version as *const c_void).and_then(|own| {
                Library::new(own.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))).ok()
            });
            Ok(Nvrtc {
                create: *library.get(b"nvrtcCreateProgram")?,
                compile: *library.get(b"nvrtcCompileProgram")?,
                destroy: *library.get(b"nvrtcDestroyProgram")?,
                error_name: *library.get(b"nvrtcGetErrorString")?,
                log: Output {
                    size: *library.get(b"nvrtcGetProgramLogSize")?,
                    read: *library.get(b"nvrtcGetProgramLog")?,
                },
                code: Output {
                    size: *library.get(b"nvrtcGetCUBINSize")?,
                    read: *library.get(b"nvrtcGetCUBIN")?,
                },
                version: (major, minor),
                _libraries: (library, builtins),
            })
        }
    }

    fn name_of(&self, status: Status) -> String {
        // SAFETY: every status, known or not, has a static name.
        unsafe { CStr::from_ptr((self.error_name)(status)) }.to_string_lossy().into_owned()
    }

    fn check(&self, function: &str, status: Status) -> Result<()> {
        match status {
            SUCCESS => Ok(()),
            _ => Err(device_error(format!("{function} failed with {}", self.name_of(status)))),
        }
    }

    /// # Safety
    /// The program must be alive.
    unsafe fn fetch(&self, function: &str, output: &Output, program: Program) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is alive, and the buffer has the size that NVRTC asked for.
        unsafe {
            self.check(function, (output.size)(program, &mut size))?;
            let mut bytes = vec![0; size];
            self.check(function, (output.read)(program, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}

struct CStrings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owned = (texts.into_iter().map(CString::new).collect::<std::result::Result<Vec<_>, _>>())
            .map_err(|_| device_error("a kernel's source holds a zero byte"))?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }

    fn count(&self) -> i32 {
        self.pointers.len() as i32
    }

    fn array(&self) -> Strings {
        self.pointers.as_ptr()
    }
}
