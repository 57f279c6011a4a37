//! NVLS in the CPU simulator, whose cards have a switch if `SIMULATED_SWITCH` says so.

use std::process::Command;

use unisono_testkit::Double;

/// Gives the exit status and all that was printed.
fn verify(switch: &str, visible: &str, flags: &str) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_unisono"));
    command.args(["verify", "--device", "cuda", "--only", "nvls"]).args(flags.split_whitespace());
    command.env("CUDA_VISIBLE_DEVICES", visible).env("SIMULATED_SWITCH", switch);
    command.env("UNISONO_ALGO", "NVLS").env("UNISONO_TIMEOUT", "2m");
    Double::new().apply(&mut command);
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

#[test]
fn threads_and_processes_reduce_through_the_switch() {
    for flags in ["-n 3 --placement processes", "-n 4 --placement threads --graph"] {
        let (status, text) = verify("1", "0,1,2,3", flags);
        assert!(status == Some(0) && text.contains("has not run on hardware"), "{text}");
    }
}

#[test]
fn a_switch_that_loses_stores_gives_wrong_data() {
    let (status, text) = verify("2", "0,1", "-n 2");
    assert!(status == Some(1) && text.contains("wrong"), "{text}");
}

#[test]
fn asking_for_multicast_where_there_is_none_is_an_error() {
    for (switch, visible, cause) in [("0", "0,1", "has no multicast"), ("1", "0", "ranks share a GPU")] {
        let (status, text) = verify(switch, visible, "-n 2");
        assert!(status == Some(1) && text.contains(cause) && text.contains("UNISONO_ALGO"), "{text}");
    }
}
