//! Passes the id through PMIx, which mpirun and srun serve. Its library is opened at run time.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::UniqueId;

const KEY: &CStr = c"unisono.id";
const COLLECT_DATA: &str = "pmix.collect";
const BOOL: u16 = 1;
const STRING: u16 = 3;
const GLOBAL: u8 = 3;

#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    /// A union, of which a flag and a string lie in the first word.
    data: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// Calls a function of the library that gives a status.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        let function = $library.get::<Function>(stringify!($name).as_bytes()).map_err(io::Error::other)?;
        check($library, stringify!($name), function($($argument),*))
    }};
}

/// Gives the id as text. Rank 0 brings it.
pub fn pass(own: Option<UniqueId>) -> io::Result<String> {
    // SAFETY: loading PMIx has no precondition. Its plug-ins look for its symbols among the global ones.
    let library =
        unsafe { Library::open(Some("libpmix.so.2"), RTLD_NOW | RTLD_GLOBAL) }.map_err(|cause| {
            io::Error::other(format!(
                "{cause}; put the directory of the launcher's libpmix in LD_LIBRARY_PATH"
            ))
        })?;
    // The program's MPI may come to use it too.
    let library = &*ManuallyDrop::new(library);
    let mut process = Process { namespace: [0; 256], rank: 0 };
    // SAFETY: the signatures are those of pmix.h. The library counts its initialisations.
    unsafe {
        call!(library, PMIx_Init(&mut process => *mut Process, null() => *const Info, 0 => usize))?;
        let id = exchange(library, &Process { rank: 0, ..process }, own);
        call!(library, PMIx_Finalize(null() => *const Info, 0 => usize)).and(id)
    }
}

/// # Safety
/// The library is PMIx, and is initialised.
unsafe fn exchange(library: &Library, root: &Process, own: Option<UniqueId>) -> io::Result<String> {
    let mut collect = Info { key: [0; 512], flags: 0, value: Value { kind: BOOL, data: [1, 0, 0] } };
    collect.key[..COLLECT_DATA.len()].copy_from_slice(COLLECT_DATA.as_bytes());
    // SAFETY: the signatures are those of pmix.h. A put copies its value, and what a get gives is ours to free.
    unsafe {
        if let Some(id) = own {
            let text = CString::new(id.to_string())?;
            let value = Value { kind: STRING, data: [text.as_ptr() as usize, 0, 0] };
            call!(library, PMIx_Put(GLOBAL => u8, KEY.as_ptr() => *const c_char, &value => *const Value))?;
        }
        call!(library, PMIx_Commit())?;
        call!(library, PMIx_Fence(null() => *const Process, 0 => usize, &collect => *const Info, 1 => usize))?;
        let mut found = null_mut();
        call!(library, PMIx_Get(
            root => *const Process, KEY.as_ptr() => *const c_char, null() => *const Info, 0 => usize,
            &mut found => *mut *mut Value
        ))?;
        let Some(&Value { kind: STRING, data: [text @ (1..), ..] }) = found.as_ref() else {
            return Err(io::Error::other("rank 0 left no text there"));
        };
        let id = CStr::from_ptr(text as *const c_char).to_string_lossy().into_owned();
        libc::free(text as *mut _);
        libc::free(found.cast());
        Ok(id)
    }
}

fn check(library: &Library, function: &str, status: c_int) -> io::Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the signature is that of pmix.h, and the function gives a static string for any status.
    let name = unsafe {
        let name = library.get::<unsafe extern "C" fn(c_int) -> *const c_char>(b"PMIx_Error_string");
        CStr::from_ptr(name.map_err(io::Error::other)?(status))
    };
    Err(io::Error::other(format!("{function} gave {}", name.to_string_lossy())))
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn the_layouts_and_constants_are_those_of_the_header() {
        if !unisono_testkit::debian(&["libpmix-dev", "pkgconf"]) {
            return;
        }
        let facts = [
            ("sizeof(pmix_proc_t)", size_of::<Process>()),
            ("offsetof(pmix_proc_t, rank)", offset_of!(Process, rank)),
            ("sizeof(pmix_value_t)", size_of::<Value>()),
            ("offsetof(pmix_value_t, data)", offset_of!(Value, data)),
            ("sizeof(pmix_info_t)", size_of::<Info>()),
            ("offsetof(pmix_info_t, flags)", offset_of!(Info, flags)),
            ("offsetof(pmix_info_t, value)", offset_of!(Info, value)),
            ("sizeof(pmix_data_type_t)", size_of_val(&BOOL)),
            ("sizeof(pmix_scope_t)", size_of_val(&GLOBAL)),
            ("PMIX_BOOL", BOOL.into()),
            ("PMIX_STRING", STRING.into()),
            ("PMIX_GLOBAL", GLOBAL.into()),
            (&format!("__builtin_strcmp(PMIX_COLLECT_DATA, {COLLECT_DATA:?})"), 0),
        ];
        unisono_testkit::assert_in_c("pmix", &["pmix.h"], facts.map(|(text, value)| (text, value as i128)));
    }
}
