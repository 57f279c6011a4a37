//! `unisono tune` and `unisono doctor`.

use std::fs;

use unisono::internal::{SETTINGS, Tuning};
use unisono_testkit::Double;

use crate::{ends_with, succeeds, unisono};

#[test]
fn tuning_replaces_a_damaged_file_with_one_that_selection_follows() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("tuning.toml");
    fs::write(&file, "version = ").unwrap();
    succeeds(unisono("tune -n 2 -e 256 --output").arg(&file).env("UNISONO_TUNING", &file));
    let rule = &Tuning::load(&file).unwrap().rules[0];
    let out = succeeds(unisono("bench -n 2 -b 256 -e 256 -i 1").env("UNISONO_TUNING", &file));
    assert!(out.contains(&rule.variant.to_string()), "{rule:?}\n{out}");
}

#[test]
fn a_tuning_file_of_release_0_1_opens_whole() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/saved/tuning.toml");
    let rules = Tuning::load(file.as_ref()).unwrap().rules;
    assert_eq!(rules.len(), fs::read_to_string(file).unwrap().matches("[[rule]]").count());
    assert_eq!(rules[0].variant.to_string(), "halving/simple/push");
}

#[test]
fn the_doctor_shows_every_setting_and_a_checked_result() {
    let out = succeeds(&mut unisono("doctor"));
    assert!(SETTINGS.iter().all(|setting| out.contains(setting.name)), "{out}");
    assert!(out.contains("ranks run on the host") && out.contains("correct, in"), "{out}");
}

#[test]
fn the_doctor_names_a_bad_setting() {
    let (out, _) = ends_with(1, unisono("doctor").env("UNISONO_TIMEOUT", "soon"));
    assert!(out.contains("PROBLEM: UNISONO_TIMEOUT has a bad value"), "{out}");
}

#[test]
fn the_doctor_says_why_ranks_stage_and_wait_as_they_do() {
    let mut command = unisono("doctor -n 3 --placement processes");
    Double::new().apply(command.env("CUDA_VISIBLE_DEVICES", "1,2"));
    let out = succeeds(&mut command);
    let reasons = [
        "since the driver offers no peer access between the GPUs of ranks 1 and 0",
        "since processes share a GPU without MPS",
    ];
    assert!(reasons.iter().all(|reason| out.contains(reason)), "{out}");
}

#[test]
fn the_doctor_says_what_to_do_about_a_misspelling_and_an_unwritable_directory() {
    let mut command = unisono("doctor");
    let (out, _) =
        ends_with(1, command.env("UNISONO_TIMEOUTS", "5").env("UNISONO_TRACE", "/dev/null/traces"));
    assert!(
        out.contains("UNISONO_TIMEOUTS is not a setting") && out.contains("change UNISONO_TRACE"),
        "{out}"
    );
}
