//! Runs each scenario of `tests/python`, whose ranks are processes that open the library with ctypes.

use unisono_testkit::tools;

use crate::built::{client, package, run};

fn scenario(name: &str, devices: usize) {
    let mut python = client(tools().program("python"), devices);
    run(python.arg("-B").arg(package().join("tests/python/scenarios.py")).args([name, &devices.to_string()]));
}

macro_rules! scenarios {
    ($($place:ident on $devices:literal: $($name:ident)*;)*) => {$(
        mod $place {$(
            #[test]
            fn $name() {
                super::scenario(stringify!($name), $devices);
            }
        )*}
    )*};
}

scenarios! {
    host on 0:
        types_and_operators rccl_spellings disagreement_is_an_error survivors_shrink hints_change_nothing
        comm_id_needs_no_exchange debug_output newer_calls unserved_calls the_last_one_out_is_not_ended
        survivors_of_two_deaths_shrink;
    separate_gpus on 2:
        types_and_operators rccl_spellings disagreement_is_an_error survivors_shrink block_limits
        the_last_one_out_is_not_ended;
    one_time_sliced_gpu on 1: rccl_spellings disagreement_is_an_error survivors_shrink hints_change_nothing;
}
