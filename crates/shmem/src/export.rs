//! The one shape of an entry point: run the body, and end the job if it fails.

/// Exports a function under the name that the parts make, and again with a `p` before it for profilers.
macro_rules! export {
    ([$($part:expr),+] ($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block) => {
        const _: () = {
            #[unsafe(export_name = concat!("p", $($part),+))]
            unsafe extern "C" fn profiled($($argument: $type),*) $(-> $result)? {
                #[allow(unused_unsafe)]
                // SAFETY: the program keeps OpenSHMEM's rules for the call's pointers.
                $crate::ending::enter(concat!($($part),+), || unsafe { $body })
            }

            #[unsafe(export_name = concat!($($part),+))]
            unsafe extern "C" fn plain($($argument: $type),*) $(-> $result)? {
                // SAFETY: the contract is the same.
                unsafe { profiled($($argument),*) }
            }
        };
    };
}

/// Exports a call that ends with a target PE, with and without a context. The body knows both as `$target`.
macro_rules! export_remote {
    ([$($part:expr),+] ($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?, |$target:ident| $body:expr) => {
        export!(["shmem_", $($part),+] ($($argument: $type,)* pe: std::ffi::c_int) $(-> $result)? {
            let $target = $crate::api::Target { context: $crate::api::Context::DEFAULT, pe };
            $body
        });
        export!(["shmem_ctx_", $($part),+] (context: $crate::api::Context, $($argument: $type,)* pe: std::ffi::c_int) $(-> $result)? {
            let $target = $crate::api::Target { context, pe };
            $body
        });
    };
}
