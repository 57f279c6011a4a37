//! Calls a run-time compiler. NVRTC and hipRTC have one interface under two sets of names.

use std::ffi::{CStr, CString, c_char};
use std::fmt;

use libloading::Library;
use unisono_bootstrap::Result;

use super::Source;
use crate::driver::table::{Handle, SUCCESS, Status, function_table};
use crate::driver::{Vendor, device_error};

function_table! {
    Functions {
        nvrtcVersion | hiprtcVersion(*mut i32, *mut i32);
        nvrtcCreateProgram | hiprtcCreateProgram(
            *mut Handle, *const c_char, *const c_char, i32, *const *const c_char, *const *const c_char
        );
        nvrtcCompileProgram | hiprtcCompileProgram(Handle, i32, *const *const c_char);
        nvrtcDestroyProgram | hiprtcDestroyProgram(*mut Handle);
        nvrtcGetProgramLogSize | hiprtcGetProgramLogSize(Handle, *mut usize);
        nvrtcGetProgramLog | hiprtcGetProgramLog(Handle, *mut u8);
        nvrtcGetCUBINSize | hiprtcGetCodeSize(Handle, *mut usize);
        nvrtcGetCUBIN | hiprtcGetCode(Handle, *mut u8);
    }
}

/// The pair of functions that give the length of a program's output and then its bytes.
pub type Output =
    (unsafe extern "C" fn(Handle, *mut usize) -> Status, unsafe extern "C" fn(Handle, *mut u8) -> Status);

pub struct Compiler {
    vendor: Vendor,
    pub functions: Functions,
    error_name: unsafe extern "C" fn(Status) -> *const c_char,
    pub version: (i32, i32),
    /// Its own, and any that it would not find by itself.
    pub libraries: Vec<Library>,
}

impl Compiler {
    pub fn open(path: &std::path::Path, vendor: Vendor) -> Result<Self, libloading::Error> {
        let error_name = if vendor == Vendor::Cuda { "nvrtcGetErrorString" } else { "hiprtcGetErrorString" };
        // SAFETY: loading a compiler has no precondition, the signatures are those of its header, and the
        // library is kept loaded.
        unsafe {
            let library = Library::new(path)?;
            let (functions, mut version) = (Functions::resolve(&library, vendor)?, (0, 0));
            (functions.nvrtcVersion)(&mut version.0, &mut version.1);
            let error_name = *library.get(error_name.as_bytes())?;
            Ok(Self { vendor, functions, error_name, version, libraries: vec![library] })
        }
    }

    /// Gives the machine code, or else the `other` output.
    pub fn compile(&self, source: &Source, options: &[String], other: Option<Output>) -> Result<Vec<u8>> {
        let unit = CStrings::new([source.text, source.name])?;
        let names = CStrings::new(source.headers.iter().map(|header| header.0))?;
        let texts = CStrings::new(source.headers.iter().map(|header| header.1))?;
        let splits = self.vendor == Vendor::Cuda && self.version >= (12, 1);
        let on_all_cores = splits.then_some("--split-compile=0");
        let options = CStrings::new(options.iter().map(String::as_str).chain(on_all_cores))?;
        let (api, mut program) = (&self.functions, Handle::default());
        // SAFETY: the strings outlive the program, each array has the stated length, and the program is used
        // only between its creation and its destruction.
        unsafe {
            let (text, name) = (unit.pointers[0], unit.pointers[1]);
            let status = (api.nvrtcCreateProgram)(
                &mut program,
                text,
                name,
                names.count(),
                texts.array(),
                names.array(),
            );
            self.check("create a program", status)?;
            let status = (api.nvrtcCompileProgram)(program, options.count(), options.array());
            let outcome = match self.check(&format!("compile {}", source.name), status) {
                Ok(()) => self.fetch(other.unwrap_or((api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)), program),
                Err(cause) => {
                    let log = self.fetch((api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog), program);
                    let log = String::from_utf8_lossy(log.as_deref().unwrap_or_default());
                    Err(device_error(format!("{cause}:\n{}", log.trim_end_matches(['\0', '\n']))))
                }
            };
            (api.nvrtcDestroyProgram)(&mut program);
            outcome
        }
    }

    fn check(&self, action: &str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: every status, known or not, has a static name.
        let name = unsafe { CStr::from_ptr((self.error_name)(status)) }.to_string_lossy();
        Err(device_error(format!("{self} could not {action} ({name})")))
    }

    /// # Safety
    /// The program must be alive.
    unsafe fn fetch(&self, (measure, read): Output, program: Handle) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is alive, and the buffer has the size that the compiler asked for.
        unsafe {
            self.check("measure its output", measure(program, &mut size))?;
            let mut bytes = vec![0; size];
            self.check("hand over its output", read(program, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}

/// `NVRTC 12.8`.
impl fmt::Display for Compiler {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}.{}", self.vendor.compiler(), self.version.0, self.version.1)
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

    fn array(&self) -> *const *const c_char {
        self.pointers.as_ptr()
    }
}
