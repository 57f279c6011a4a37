//! `unisono verify`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use unisono_testkit::Double;

use crate::{ends_with, eventually, is_running, succeeds, unisono};

#[test]
fn quick_runs_pass_with_any_number_of_ranks() {
    for ranks in [1, 2, 3, 5, 8, 16] {
        let out = succeeds(&mut unisono(&format!("verify --quick --device host -n {ranks} --seed {ranks}")));
        let stages = [
            "every kind of call",
            "long group",
            "long calls",
            "differ by rank",
            "dependent",
            "with a norm",
            "neighbours",
            "split",
        ];
        assert!(stages.iter().all(|stage| out.contains(stage)) && out.contains("Passed"), "{out}");
    }
}

#[test]
fn a_full_run_passes_on_threads() {
    let out = succeeds(&mut unisono("verify -n 3 --placement threads"));
    assert!(out.contains("large messages") && out.contains("experts") && out.contains("1000 cases"), "{out}");
}

#[test]
fn words_choose_the_cases() {
    let out = succeeds(unisono("verify --quick --registered --only").arg(" Broadcast  RING/ "));
    assert!(out.contains("broadcast") && !out.contains("all-reduce") && !out.contains("split"), "{out}");
}

#[test]
fn busy_neighbours_keep_within_the_hardware_queues() {
    let verify = |queues: &str, status| {
        let mut command = unisono("verify --quick -n 2 --placement threads --only busy-neighbours");
        Double::new()
            .apply(command.env("CUDA_VISIBLE_DEVICES", "0").env("CUDA_DEVICE_MAX_CONNECTIONS", queues));
        ends_with(status, &mut command)
    };
    assert!(verify("4", 0).0.contains("Passed: 4 cases"));
    assert!(verify("2", 2).1.contains("busy neighbours are left out"));
}

#[test]
fn settings_that_give_up_the_canonical_order_are_not_held_to_it() {
    for (name, value) in [("UNISONO_ALGO", "ring"), ("UNISONO_REPRODUCIBLE", "off")] {
        assert!(succeeds(unisono("verify --quick -n 5").env(name, value)).contains("Passed"));
    }
}

#[test]
fn ranks_die_with_the_command() {
    let mut command = unisono("bench -n 3 -i 1000000 -b 16M -e 16M").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(command.stdout.take().unwrap()).lines();
    lines.next().expect("the heading comes once all ranks have joined").unwrap();
    let parent = format!("PPid:\t{}\n", command.id());
    let ranks: Vec<_> = (std::fs::read_dir("/proc").unwrap().flatten())
        .filter(|entry| {
            std::fs::read_to_string(entry.path().join("status")).is_ok_and(|s| s.contains(&parent))
        })
        .map(|entry| entry.file_name().into_string().unwrap())
        .collect();
    command.kill().unwrap();
    command.wait().unwrap();
    assert_eq!(ranks.len(), 3);
    eventually(|| !ranks.iter().any(|rank| is_running(rank)));
}

#[test]
fn experts_pass_from_graphs_and_are_free_of_races() {
    let mut command = unisono("verify --quick -n 2 --placement threads --graph --only experts");
    Double::new().sanitized(true).apply(command.env("CUDA_VISIBLE_DEVICES", "0"));
    assert!(succeeds(&mut command).contains("Passed: 6 cases"));
}
