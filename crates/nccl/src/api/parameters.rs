//! Lets a program read the `NCCL_*` variables that this library honours.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};

use unisono::Result;
use unisono::internal::log;

use crate::abi::{self, Out};
use crate::environment::{self, VARIABLES};
use crate::status::{Status, enter, invalid_argument};

/// `ncclParamHandle_t`: the address of the variable's name.
type Parameter = *const c_char;

struct Names([Parameter; VARIABLES.len()]);

// SAFETY: the pointers are to constant strings.
unsafe impl Sync for Names {}

static NAMES: Names = {
    let (mut names, mut index) = ([std::ptr::null(); VARIABLES.len()], 0);
    while index < names.len() {
        names[index] = VARIABLES[index].as_ptr();
        index += 1;
    }
    Names(names)
};

thread_local! {
    /// What `ncclParamGetStr` last pointed this thread to.
    static BY_HANDLE: RefCell<CString> = RefCell::default();
    /// The same for `ncclParamGetParameter`.
    static BY_NAME: RefCell<CString> = RefCell::default();
}

/// # Safety
///
/// `name` is null or a C string.
unsafe fn bind(name: *const c_char) -> Result<Parameter> {
    if name.is_null() {
        return Err(abi::null("key"));
    }
    // SAFETY: the caller vouches for the string.
    let name = unsafe { CStr::from_ptr(name) };
    let index = VARIABLES.iter().position(|&known| known == name);
    index
        .map(|index| NAMES.0[index])
        .ok_or_else(|| invalid_argument(format!("unisono has no parameter {name:?}")))
}

/// Empty for a variable that is not set.
fn text(parameter: Parameter) -> Result<String> {
    let index = NAMES.0.iter().position(|&known| known == parameter);
    let index = index.ok_or_else(|| invalid_argument("the parameter's handle is not from ncclParamBind"))?;
    Ok(environment::text(&VARIABLES[index].to_string_lossy()).unwrap_or_default())
}

fn keep(text: String, kept: &RefCell<CString>) -> *const c_char {
    kept.replace(CString::new(text).unwrap_or_default());
    kept.borrow().as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclParamBind(out: *mut Parameter, name: *const c_char) -> Status {
    // SAFETY: the module's contract.
    enter("ncclParamBind", || unsafe {
        Out::new(out, "out").and_then(|out| bind(name).map(|bound| out.set(bound)))
    })
}

macro_rules! integer_getters {
    ($($name:ident: $integer:ty),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(parameter: Parameter, out: *mut $integer) -> Status {
            enter(stringify!($name), || {
                // SAFETY: the module's contract.
                let (out, text) = (unsafe { Out::new(out, "out") }?, text(parameter)?);
                let value = if text.is_empty() { Ok(0) } else { text.parse() };
                let problem = |_| invalid_argument(format!("{text:?} is not an {}", stringify!($integer)));
                value.map(|value| out.set(value)).map_err(problem)
            })
        }
    )*};
}

integer_getters!(ncclParamGetI8: i8, ncclParamGetI16: i16, ncclParamGetI32: i32, ncclParamGetI64: i64);
integer_getters!(ncclParamGetU8: u8, ncclParamGetU16: u16, ncclParamGetU32: u32, ncclParamGetU64: u64);

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclParamGetStr(parameter: Parameter, out: *mut *const c_char) -> Status {
    enter("ncclParamGetStr", || {
        // SAFETY: the module's contract.
        let (out, text) = (unsafe { Out::new(out, "out") }?, text(parameter)?);
        out.set(BY_HANDLE.with(|kept| keep(text, kept)));
        Ok(())
    })
}

/// Every parameter is text, so its bytes are a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclParamGet(
    parameter: Parameter,
    out: *mut u8,
    room: c_int,
    length: *mut c_int,
) -> Status {
    enter("ncclParamGet", || {
        let text = text(parameter)? + "\0";
        // SAFETY: the module's contract.
        unsafe { Out::new(length, "len") }?.set(text.len() as c_int);
        if out.is_null() || abi::natural(room, "length")? < text.len() {
            return Err(invalid_argument(format!("the value needs a buffer of {} bytes", text.len())));
        }
        // SAFETY: the module's contract, by which the buffer has `room` bytes.
        unsafe { out.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclParamGetParameter(
    name: *const c_char,
    value: *mut *const c_char,
    length: *mut c_int,
) -> Status {
    enter("ncclParamGetParameter", || {
        // SAFETY: the module's contract.
        let (value, length, text) =
            unsafe { (Out::new(value, "value")?, Out::new(length, "valueLen")?, text(bind(name)?)?) };
        length.set(text.len() as c_int);
        value.set(BY_NAME.with(|kept| keep(text, kept)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclParamGetAllParameterKeys(
    table: *mut *const Parameter,
    length: *mut c_int,
) -> Status {
    enter("ncclParamGetAllParameterKeys", || {
        // SAFETY: the module's contract.
        let (table, length) = unsafe { (Out::new(table, "table")?, Out::new(length, "tableLen")?) };
        table.set(NAMES.0.as_ptr());
        length.set(NAMES.0.len() as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclParamDumpAll() {
    enter("ncclParamDumpAll", || {
        environment::announce();
        for name in VARIABLES.map(CStr::to_string_lossy) {
            log::write(
                log::Level::Info,
                format_args!("{name}={}", environment::text(&name).unwrap_or_default()),
            );
        }
        Ok(())
    });
}
