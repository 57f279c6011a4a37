//! Runs each case of `tests/c` in a process of its own, on host memory and on the simulated GPUs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use unisono_testkit::Double;

use crate::built::{client, package, prefix, run};

fn build(name: &str, library: &str, double: &Double) -> PathBuf {
    let program = prefix().join(name);
    let files = fs::read_dir(package().join("tests/c")).unwrap().map(|entry| entry.unwrap().path());
    let mut command = Command::new("cc");
    command.args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(&program);
    command.arg("-I").arg(prefix().join("include"));
    command.args(files.filter(|file| file.extension().is_some_and(|extension| extension == "c")));
    run(command.arg("-L").arg(prefix().join("lib")).arg(library).args(double.c_options()));
    program
}

fn program() -> &'static Path {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| build("cases", "-lnccl", &Double::new()))
}

/// The same cases as a program for HIP that is linked against RCCL.
fn run_on_amd(case: &str) {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let double = Double::hip("gfx942").devices(2);
    let mut command = client(PROGRAM.get_or_init(|| build("amd-cases", "-l:librccl.so.1", &double)), 0);
    double.apply(command.env("HIP_VISIBLE_DEVICES", "0,1"));
    run(command.args([case, "gpu"]));
}

macro_rules! cases {
    (both: $($both:ident)*; host: $($host:ident)*; gpu: $($gpu:ident)*; cuda: $($cuda:ident)*;) => {
        cases!(@place host, 0, $($both)* $($host)*);
        cases!(@place gpu, 2, $($both)* $($gpu)* $($cuda)*);
        cases!(@amd $($both)* $($gpu)*);

        #[test]
        fn every_case_is_run() {
            let listed = [$(stringify!($both),)* $(stringify!($host),)* $(stringify!($gpu),)* $(stringify!($cuda),)*];
            for case in run(&mut client(program(), 0)).lines() {
                assert!(listed.contains(&case), "{case} is not listed");
            }
        }
    };
    (@amd $($case:ident)*) => {
        mod amd {$(
            #[test]
            fn $case() {
                super::run_on_amd(stringify!($case));
            }
        )*}
    };
    (@place $place:ident, $devices:literal, $($case:ident)*) => {
        mod $place {$(
            #[test]
            fn $case() {
                super::run(super::client(super::program(), $devices).args([stringify!($case), stringify!($place)]));
            }
        )*}
    };
}

cases! {
    both:
        an_all_reduce_ends_in_a_norm
        groups_nest_and_one_thread_drives_all_ranks
        transfers_advance_independently_between_two_ranks
        non_blocking_calls_return_at_once_and_are_polled
        in_place_calls_and_unused_null_buffers
        empty_collectives_do_nothing_and_empty_transfers_are_matched
        fp8_has_the_encoding_of_the_device
        one_rank_copies_and_scales
        another_thread_aborts_a_blocking_communicator
        host_scalars_are_read_at_once_and_device_scalars_at_each_run
        the_allocator_needs_no_communicator_and_makes_windows
        puts_arrive_with_their_signals
        puts_reach_another_machine
        a_wait_for_signals_needs_only_their_sender
        a_communicator_grows_to_another_machine
        a_split_without_a_colour_is_null
        shrink_and_grow_keep_the_order_of_ranks
        suspend_resume_revoke_and_finalize
        a_simulated_group_is_timed_and_not_run
        a_forked_child_does_no_harm
        bad_arguments_touch_nothing
        a_destroyed_communicator_is_an_error
        bad_ids_and_configs_are_refused
        configs_of_newer_and_older_releases_work;
    host:
        a_window_that_cannot_be_served_is_null;
    gpu:
        calls_are_queued_and_ordered_across_streams
        graphs_alternate_with_eager_calls_and_outlive_the_communicator
        ranks_on_one_gpu_share_a_stream_in_a_group
        an_abort_drains_a_replayed_graph
        aborts_in_a_group_drain_communicators_that_share_a_stream;
    cuda:
        slices_of_unexportable_memory_at_reused_addresses
        kernels_find_peers_through_windows_and_device_communicators;
}
