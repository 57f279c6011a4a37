//! `verify` on the real kernels in the CPU simulator, and planted faults that it must catch there.

use std::process::{Command, Output};

use unisono_testkit::Double;

fn verify(double: &Double, visible: &str, flags: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_unisono"));
    command.args(["verify", "--quick", "--device", "cuda"]).args(flags.split_whitespace());
    command.env("CUDA_VISIBLE_DEVICES", visible).env("UNISONO_TIMEOUT", "2m");
    double.apply(&mut command);
    command.output().unwrap()
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

fn passes(double: &Double, visible: &str, flags: &str) {
    let output = verify(double, visible, flags);
    assert!(output.status.success(), "{}", text(&output));
}

#[test]
fn one_rank() {
    passes(&Double::new(), "0", "-n 1");
}

#[test]
fn threads_on_one_gpu() {
    passes(&Double::new(), "0", "-n 3 --placement threads");
}

#[test]
fn threads_on_two_gpus_from_graphs() {
    passes(&Double::new(), "2,3", "-n 2 --placement threads --graph");
}

#[test]
fn processes_under_mps_with_registered_buffers() {
    passes(&Double::new().mps(true), "0,1", "-n 4 --placement processes --registered");
}

#[test]
fn gpus_without_peer_access_stage_through_the_host() {
    passes(&Double::new(), "1,2", "-n 2 --placement processes");
}

#[test]
fn time_sliced_processes_from_graphs() {
    passes(&Double::new(), "0", "-n 3 --placement processes --graph");
}

#[test]
fn three_machines_from_graphs() {
    passes(&Double::new().mps(true), "0,1", "--hosts 2,1,2 --graph");
}

#[test]
fn collnet_reduces_in_software() {
    passes(&Double::new().mps(true), "0,1", "--hosts 2,2 --only collnet");
}

#[test]
fn registered_buffers_on_several_machines() {
    passes(&Double::new().mps(true), "0,1", "--hosts 3,2 --registered --only two-level");
}

#[test]
fn no_access_races() {
    passes(&Double::new().sanitized(true), "0", "-n 2 --placement threads");
}

#[test]
fn a_planted_missing_release_is_a_race() {
    let double = Double::new().sanitized(true).plant_in(
        "collectives/channel.h",
        "arch::store_release(address, counter)",
        "arch::store_relaxed(address, counter)",
    );
    let output = verify(&double, "0", "-n 2 --placement threads");
    assert!(!output.status.success() && text(&output).contains("data race"), "{}", text(&output));
}

#[test]
fn a_planted_dropped_tail_is_wrong_data() {
    let double =
        Double::new().plant_in("data/irregular.h", "else if (at.bytes > 0)", "else if (at.bytes > 8)");
    let output = verify(&double, "0", "-n 2 --placement threads");
    assert!(output.status.code() == Some(1) && text(&output).contains("wrong"), "{}", text(&output));
}
