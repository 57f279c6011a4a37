//! Has a C++ compiler compare every function, constant and layout that HIP is called with against AMD's headers.

use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use unisono_testkit::{hip_include, rocm};

use super::{PointerAttributes, Properties};
use crate::compiler::program;
use crate::driver::Vendor;
use crate::driver::table::{self, IpcHandle, Row};

/// Rust's types as C++ templates that say which of C's they can stand for.
const PRELUDE: &str = r#"
    #include <cstddef>
    #include <type_traits>
    #include <hip/hip_runtime_api.h>
    #include <hsa/hsa_ext_amd.h>
    using namespace std;

    template <size_t N> struct Integer {
      template <class C> static constexpr bool fits() { return (is_integral_v<C> || is_enum_v<C>) && sizeof(C) == N; }
    };
    struct Handle {
      template <class C> static constexpr bool fits() { return is_pointer_v<C>; }
    };
    struct u64 {  // Device addresses are integers in Rust.
      template <class C> static constexpr bool fits() { return Integer<8>::fits<C>() || is_convertible_v<void*, C>; }
    };
    struct c_void {
      template <class C> static constexpr bool fits() { return is_void_v<C>; }
    };
    struct u8 {
      template <class C> static constexpr bool fits() {
        if constexpr (is_void_v<C>) return true; else return Integer<1>::fits<C>();
      }
    };
    template <class T> struct Exactly {
      template <class C> static constexpr bool fits() { return is_same_v<C, T>; }
    };
    template <class T> struct To {
      template <class C> static constexpr bool fits() {
        if constexpr (is_pointer_v<C>) return T::template fits<remove_cv_t<remove_pointer_t<C>>>(); else return false;
      }
    };
    using c_char = Integer<1>;
    using i32 = Integer<4>;
    using u32 = Integer<4>;
    using Status = Integer<4>;
    using usize = Integer<8>;
    using Destructor = Exactly<void (*)(void*)>;
    using Uuid = Exactly<hipUUID>;
    using IpcHandle = Exactly<hipIpcMemHandle_t>;
    using Properties = Exactly<hipDeviceProp_t>;
    using PointerAttributes = Exactly<hipPointerAttribute_t>;

    template <class... Rust> struct Takes {
      template <class Result, class... C> static constexpr bool in(Result (*)(C...)) {
        return Status::fits<Result>() && (Rust::template fits<C>() && ...);
      }
    };
    static_assert(sizeof(hipUUID) == 16);
"#;

fn in_cpp(rust: &str) -> String {
    let pointee = rust.strip_prefix("*mut ").or(rust.strip_prefix("*const "));
    pointee.map_or_else(|| rust.replace("[u8; 16]", "Uuid"), |pointee| format!("To<{}>", in_cpp(pointee)))
}

fn signature(row: &Row) -> String {
    let (name, arguments) = (row.name(Vendor::Hip), row.arguments.iter().map(|argument| in_cpp(argument)));
    format!("Takes<{}>::in({name})", arguments.collect::<Vec<_>>().join(", "))
}

fn layouts() -> Vec<String> {
    macro_rules! layout {
        ($rust:ty = $c:literal $(, $field:ident = $in_c:literal)*) => {
            vec![
                format!("sizeof({}) == {}", $c, size_of::<$rust>()),
                format!("alignof({}) <= {}", $c, align_of::<$rust>()),
                $(format!("offsetof({}, {}) == {}", $c, $in_c, offset_of!($rust, $field)),)*
            ]
        };
    }
    let attributes = layout!(
        PointerAttributes = "hipPointerAttribute_t",
        kind = "type",
        device = "device",
        device_address = "devicePointer",
        host_address = "hostPointer",
        is_managed = "isManaged",
        allocation_flags = "allocationFlags"
    );
    let properties = layout!(
        Properties = "hipDeviceProp_t",
        target = "gcnArchName",
        after = "maxSharedMemoryPerMultiProcessor"
    );
    [attributes, properties, layout!(IpcHandle = "hipIpcMemHandle_t")].concat()
}

/// Gives the compiler's complaints.
fn compare(release: u32, prefix: &Path, rows: &[&Row], mut claims: Vec<String>) -> String {
    claims.extend(rows.iter().map(|row| signature(row)));
    let claims: String = claims.iter().map(|claim| format!("static_assert({claim}, {claim:?});\n")).collect();
    let compiler = if release == 6 { "#include <hip/hiprtc.h>" } else { "" };
    let file = tempfile::Builder::new().suffix(".cc").tempfile().unwrap();
    std::fs::write(&file, format!("#define __HIP_DISABLE_CPP_FUNCTIONS__\n{PRELUDE}\n{compiler}\n{claims}"))
        .unwrap();
    let mut command = Command::new("g++");
    command.args(["-std=c++20", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-isystem"]);
    let output = command
        .arg(hip_include(release))
        .arg("-idirafter")
        .arg(prefix.join("include"))
        .arg(file.path())
        .output()
        .unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.success(), complaints.is_empty(), "{complaints}");
    complaints
}

#[test]
fn the_tables_agree_with_rocm_6_and_7() {
    let Some(prefix) = &rocm() else { return };
    std::thread::scope(|scope| {
        for (release, compiler) in [(6, program::Functions::ROWS), (7, &[])] {
            scope.spawn(move || {
                let rows: Vec<_> =
                    table::Common::ROWS.iter().chain(super::Functions::ROWS).chain(compiler).collect();
                let constants = table::IN_HIP.iter().chain(super::IN_HIP);
                let constants = constants.map(|(name, value)| format!("({name}) == {value}"));
                let complaints = compare(release, prefix, &rows, constants.chain(layouts()).collect());
                assert!(complaints.is_empty(), "ROCm {release}:\n{complaints}");
            });
        }
    });
}

#[test]
fn each_kind_of_mistake_is_noticed() {
    let Some(prefix) = &rocm() else { return };
    let mistakes = [
        Row { names: &["hipSetDevice"], arguments: &["u64"] },
        Row { names: &["hipMemGetInfo"], arguments: &["*mut usize", "*mut u32"] },
        Row { names: &["hipEventRecord"], arguments: &["Handle"] },
        Row { names: &["hipIpcOpenMemHandle"], arguments: &["*mut u64", "*const IpcHandle", "u32"] },
    ];
    let wrong_constant = "hipDeviceMallocUncached == 1".to_owned();
    let complaints = compare(6, prefix, &mistakes.each_ref(), vec![wrong_constant.clone()]);
    let errors: Vec<_> = complaints.lines().filter(|line| line.contains("error")).collect();
    assert!(errors.len() > mistakes.len() && complaints.contains(&wrong_constant), "{complaints}");
    assert!(mistakes.iter().all(|row| complaints.contains(row.names[0])), "{complaints}");
}
