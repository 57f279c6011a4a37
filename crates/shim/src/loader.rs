//! Finds NVIDIA's own functions, and hands the wrappers to programs that look functions up at run time.

use std::arch::naked_asm;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use crate::view::View;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// Calls NVIDIA's function of this name.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        static FOUND: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let name = concat!(stringify!($name), "\0");
        match FOUND.get().copied().or_else(|| $crate::loader::find(name).inspect(|&found| _ = FOUND.set(found))) {
            None => $crate::loader::not_found(name),
            Some(function) => {
                let function: unsafe extern "C" fn($(call!(@type $argument)),*) -> i32 =
                    unsafe { std::mem::transmute(function) };
                unsafe { function($($argument),*) }
            }
        }
    }};
    (@type $argument:expr) => { _ };
}
pub(crate) use call;

/// The C library's. Its version is that of the first release for the processor.
static DLSYM: LazyLock<Dlsym> = LazyLock::new(|| unsafe {
    let version = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    std::mem::transmute::<*mut c_void, Dlsym>(libc::dlvsym(
        libc::RTLD_NEXT,
        c"dlsym".as_ptr(),
        version.as_ptr(),
    ))
});

/// Reads the environment without `getenv`, which is replaced below.
pub fn variable(name: &CStr) -> Option<&'static CStr> {
    unsafe extern "C" {
        static environ: *const *const c_char;
    }
    let (entries, length) = (unsafe { environ }, name.count_bytes());
    let entries = (0..).map_while(|at| (!entries.is_null()).then(|| unsafe { *entries.add(at) }));
    let is_named = |&entry: &*const c_char| unsafe {
        libc::strncmp(entry, name.as_ptr(), length) == 0 && *entry.add(length) as u8 == b'='
    };
    entries
        .take_while(|entry| !entry.is_null())
        .find(is_named)
        .map(|entry| unsafe { CStr::from_ptr(entry.add(length + 1)) })
}

/// `name` ends with a zero byte.
pub fn find(name: &str) -> Option<usize> {
    let libraries = match name {
        _ if name.starts_with("nvml") => vec![c"libnvidia-ml.so.1".to_owned()],
        _ if name.starts_with("cuda") => runtimes(),
        _ => vec![c"libcuda.so.1".to_owned()],
    };
    libraries.iter().find_map(|library| unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY);
        (!library.is_null())
            .then(|| DLSYM(library, name.as_ptr().cast()) as usize)
            .filter(|&found| found != 0)
    })
}

/// Each library's error for a function that it lacks.
pub fn not_found(name: &str) -> i32 {
    if name.starts_with("nvml") { 13 } else { 500 }
}

/// The loaded runtimes, the newest first. Some wheels bring one under a name of their own.
fn runtimes() -> Vec<CString> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        let path = unsafe { CStr::from_ptr((*object).dlpi_name) };
        if file_name(path).starts_with(b"libcudart") {
            unsafe { &mut *paths.cast::<Vec<CString>>() }.push(path.to_owned());
        }
        0
    }
    let mut paths = Vec::<CString>::new();
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths.sort_by_key(|path| {
        std::cmp::Reverse(path.to_string_lossy().rsplit(".so.").next().map(str::to_owned))
    });
    paths
}

fn file_name(path: &CStr) -> &[u8] {
    path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

/// The file of the loaded object that holds this address.
fn object_at(address: *const c_void) -> &'static CStr {
    let mut found: libc::Dl_info = unsafe { std::mem::zeroed() };
    if unsafe { libc::dladdr(address, &mut found) } == 0 {
        c""
    } else {
        unsafe { CStr::from_ptr(found.dli_fname) }
    }
}

/// This library's wrapper of that name.
pub fn wrapper(name: &CStr) -> Option<*mut c_void> {
    let own = object_at(find as *const c_void);
    let found =
        unsafe { DLSYM(libc::dlopen(own.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD), name.as_ptr()) };
    // The program must not take this miss for one of its own.
    unsafe { libc::dlerror() };
    Some(found).filter(|found| !found.is_null() && object_at(*found) == own)
}

/// Defines a function of the C library as a jump to what `choose` gives for its two arguments and its caller.
///
/// `dlsym` depends on who calls it, so the return address must stay the caller's. That is also passed on as a third
/// argument.
macro_rules! redirect {
    ($($name:ident)* => $choose:path) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "mov rdx, [rsp]", "push rdi", "push rsi", "push rdx",
                "call {}",
                "pop rdx", "pop rsi", "pop rdi", "jmp rax",
                sym $choose
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x0, x1, [sp, #-32]!", "str x30, [sp, #16]", "mov x2, x30",
                "bl {}",
                "mov x16, x0", "ldr x30, [sp, #16]", "mov x2, x30", "ldp x0, x1, [sp], #32", "br x16",
                sym $choose
            );
        }
    )*};
}

redirect!(dlsym => choose_dlsym);
redirect!(getenv => choose_getenv);

/// NVIDIA's own libraries hold private copies of the runtime, which see the cards. So they get no wrappers.
unsafe extern "C" fn choose_dlsym(library: *mut c_void, name: *const c_char, caller: *const c_void) -> Dlsym {
    unsafe extern "C" fn wrapping(library: *mut c_void, name: *const c_char) -> *mut c_void {
        let wrapper = wrapper(unsafe { CStr::from_ptr(name) });
        let found = unsafe { DLSYM(library, name) };
        wrapper.filter(|_| !found.is_null()).unwrap_or(found)
    }
    let starts = |text: &[u8], starts: [&[u8]; 2]| starts.iter().any(|start| text.starts_with(start));
    let is_wrapped = ![libc::RTLD_DEFAULT, libc::RTLD_NEXT].contains(&library)
        && starts(unsafe { CStr::from_ptr(name) }.to_bytes(), [b"cu", b"nvml"])
        && !starts(file_name(object_at(caller)), [b"libcu", b"libnv"]);
    if is_wrapped { wrapping } else { *DLSYM }
}

/// The program's `CUDA_VISIBLE_DEVICES` counts shown GPUs, so the driver is told their cards in its place.
unsafe extern "C" fn choose_getenv(
    name: *const c_char,
    _: usize,
    caller: *const c_void,
) -> unsafe extern "C" fn(*const c_char) -> *mut c_char {
    unsafe extern "C" fn plain(name: *const c_char) -> *mut c_char {
        variable(unsafe { CStr::from_ptr(name) }).map_or(null_mut(), |value| value.as_ptr().cast_mut())
    }
    unsafe extern "C" fn for_driver(name: *const c_char) -> *mut c_char {
        let list = View::read().and_then(|view| CString::new(view.list_for_driver()).ok());
        list.map_or_else(|| unsafe { plain(name) }, CString::into_raw)
    }
    let is_driver = unsafe { CStr::from_ptr(name) } == c"CUDA_VISIBLE_DEVICES"
        && file_name(object_at(caller)).starts_with(b"libcuda.so");
    if is_driver { for_driver } else { plain }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetDriverEntryPointByVersion(
    name: *const c_char,
    function: *mut *mut c_void,
    version: u32,
    flags: u64,
    found: *mut c_int,
) -> i32 {
    let status = call!(cudaGetDriverEntryPointByVersion(name, function, version, flags, found));
    unsafe { wrap_entry_point(status, name, function, version) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetDriverEntryPoint(
    name: *const c_char,
    function: *mut *mut c_void,
    flags: u64,
    found: *mut c_int,
) -> i32 {
    let status = call!(cudaGetDriverEntryPoint(name, function, flags, found));
    unsafe { wrap_entry_point(status, name, function, runtime_version()) }
}

pub fn runtime_version() -> u32 {
    let mut version = 0;
    call!(cudaRuntimeGetVersion(&raw mut version));
    version
}

/// The runtime takes a plain name, and gives the newest form that the `version` of CUDA has.
unsafe fn wrap_entry_point(
    status: i32,
    name: *const c_char,
    function: *mut *mut c_void,
    version: u32,
) -> i32 {
    if status != 0 || unsafe { *function }.is_null() {
        return status;
    }
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let suffix = match (&*name, version) {
        ("cuCtxCreate", 12050..) => "_v4",
        ("cuCtxCreate", 11040..) => "_v3",
        ("cuCtxGetDevice", ..13000) | ("cuMemAdvise" | "cuMemPrefetchAsync", ..12020) => "",
        _ => "_v2",
    };
    let named = |suffix| wrapper(&CString::new(format!("{name}{suffix}")).ok()?);
    named(suffix).or_else(|| named("")).inspect(|&wrapper| unsafe { *function = wrapper });
    status
}
