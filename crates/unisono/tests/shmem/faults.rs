//! A kernel's waits end when they must, its mistakes are named, and its lines stay whole.

use std::time::Duration;

use unisono::Config;
use unisono::ErrorKind::{Aborted, InvalidUsage, Remote, Timeout};
use unisono_testkit::Double;

use crate::launcher::Launcher;
use crate::{BACKENDS, assert_fails, options};

const KERNELS: &str = include_str!("faults.cu");

#[test]
fn waits_end_and_say_what_they_saw() {
    if !Double::new().rerun() {
        return;
    }
    for setup in BACKENDS {
        setup.run_with(2, &options(), |heap| {
            let (launcher, word) = (Launcher::new(&heap, KERNELS), heap.allocate::<i32>(1).unwrap());
            if heap.pe() == 0 {
                std::thread::sleep(Duration::from_millis(50));
                return heap.abort_handle().abort();
            }
            let words = ["rank 0", "aborted", "wait on PE 1", "expected < -3 and saw 0"];
            assert_fails(launcher.run("wait", (2, 40), &[word.address()]), Remote, &words);
        });
        setup.run_with(2, &options(), |heap| {
            let launcher = Launcher::new(&heap, KERNELS);
            if heap.pe() == 1 {
                let words = ["left the job", "on PE 1 for PE 0", "expected >= 1 and saw 0"];
                assert_fails(launcher.run("barrier", (1, 40), &[]), Remote, &words);
            }
        });
    }
    let hasty = options().config(Config::new().timeout(Duration::from_millis(500)));
    BACKENDS[0].run_with(1, &hasty, |heap| {
        let (launcher, word) = (Launcher::new(&heap, KERNELS), heap.allocate::<i32>(1).unwrap());
        word.write(0, &[12]).unwrap();
        let words = ["deadline", "on PE 0", "expected < -3 and saw 12"];
        assert_fails(launcher.run("wait", (1, 1), &[word.address()]), Timeout, &words);
    });
    BACKENDS[0].run_with(1, &options(), |heap| {
        let (launcher, word) = (Launcher::new(&heap, KERNELS), heap.allocate::<i32>(1).unwrap());
        heap.abort_handle().abort();
        assert_fails(launcher.run("wait", (1, 1), &[word.address()]), Aborted, &["expected < -3"]);
    });
}

#[test]
fn mistakes_are_named() {
    if !Double::new().rerun() {
        return;
    }
    let mistakes = [
        ([0, 1, 0], 0, "named PE 1, which is out of range"),
        ([0, u64::MAX, 0], 0, "named PE -1, which is out of range"),
        ([1 << 40, 0, 0], 0, "not in the symmetric heap"),
        ([0, 0, 7], 0, "a context or a team (7) that is not valid"),
        ([0, 0, 0], 1, "of the device header, but the library has version"),
    ];
    for ([shift, pe, team], newer, words) in mistakes {
        BACKENDS[0].run_with(1, &options(), |heap| {
            let (mut launcher, word) = (Launcher::new(&heap, KERNELS), heap.allocate::<i32>(1).unwrap());
            bytemuck::bytes_of_mut(&mut launcher.handle)[0] += newer;
            let outcome = launcher.run("set", (1, 1), &[word.address() + shift, pe, team]);
            assert_fails(outcome, InvalidUsage, &["a kernel on PE 0", words]);
        });
    }
}

#[test]
fn a_macro_also_checks_the_word_of_a_wait() {
    if Double::new().rerun() {
        BACKENDS[0].run_with(1, &options(), |heap| {
            let launcher =
                Launcher::new(&heap, concat!("#define UNISONO_SHMEM_CHECKS\n", include_str!("faults.cu")));
            assert_fails(launcher.run("wait", (1, 1), &[64]), InvalidUsage, &["not in the symmetric heap"]);
        });
    }
}

#[test]
fn printed_lines_stay_whole() {
    // More lines than the ring holds.
    const SHAPE: (u32, u32) = (6, 100);
    let Some(output) = Double::new().rerun_output() else {
        return BACKENDS[0].run(2, |heap| Launcher::new(heap, KERNELS).run("greet", SHAPE, &[]).unwrap());
    };
    let printed = String::from_utf8_lossy(&output.stdout);
    let mut lines: Vec<_> = printed.lines().filter_map(|line| Some(&line[line.find("hello")?..])).collect();
    let mut expected: Vec<_> =
        (0..1200).map(|n| format!("hello from {}/{} of 600: -1 0.5", n / 600, n % 600)).collect();
    lines.sort_unstable();
    expected.sort_unstable();
    assert!(output.status.success() && lines == expected, "{output:?}");
}
