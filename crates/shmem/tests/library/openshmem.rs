//! OpenSHMEM programs that oshcc built and oshrun starts.

use std::path::{Path, PathBuf};

use crate::{STRICT, assert_ends, oshrun, oshrun_apart, prefix, run, sources, text, tool};

fn build(name: &str) -> PathBuf {
    let (source, program) = (sources().join(format!("{name}.c")), prefix().join(name));
    run(tool("oshcc").args(STRICT).args(["-std=c11", "-pthread"]).arg(source).arg("-o").arg(&program));
    program
}

#[test]
fn calls_give_the_right_data() {
    let program = build("calls");
    for pes in [1, 2, 5] {
        let printed = run(oshrun(pes, &program).env("SHMEM_SYMMETRIC_SIZE", " 8 MiB\r\n"));
        assert_eq!(printed.matches(&format!("passed, one of {pes} here")).count(), pes, "{printed}");
    }
    let has_fabric = unisono_testkit::debian(&["libfabric1"]);
    for link in ["tcp", "fabric"].into_iter().take(1 + usize::from(has_fabric)) {
        let settings = [("UNISONO_LINK", link), ("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "lo")];
        let printed = run(oshrun_apart(3, 2, &program).env("SHMEM_SYMMETRIC_SIZE", "8M").envs(settings));
        let counts = ["one of 2 here", "one of 1 here"].map(|words| printed.matches(words).count());
        assert_eq!(counts, [2, 1], "{printed}");
    }
}

#[test]
fn non_blocking_calls_and_another_contexts_quiet_do_not_wait_for_a_stopped_pe() {
    run(&mut oshrun_apart(3, 1, &build("overlap")));
}

#[test]
fn jobs_end_with_their_cause_and_leave_no_pe_behind() {
    let program = build("endings");
    let endings: [(&str, i32, &[&str]); 12] = [
        ("early", 1, &["unisono: PE ", "shmem_barrier_all: the library is not initialised"]),
        ("sizes", 1, &["shmem_malloc: PE 1 allocates 16 bytes but PE 0 allocates 8 bytes"]),
        ("missed", 1, &["barrier"]),
        ("pe", 1, &["PE 1: shmem_int_p: PE -1 is out of range"]),
        ("address", 1, &["PE 1: shmem_int_atomic_inc:", "not symmetric"]),
        ("comparison", 1, &["PE 1: shmem_int_wait_until: 17 is none of"]),
        ("deadline", 1, &["PE 1 gave up", "expected > 4 and saw 0"]),
        ("free", 1, &["PE 1: shmem_free:", "not allocated from the symmetric heap"]),
        ("exit 0", 0, &[]),
        ("exit 7", 7, &[]),
        ("killed", 137, &["rank 1"]),
        ("fails", 3, &["rank 1"]),
    ];
    let apart =
        endings.into_iter().filter(|(ending, ..)| ["sizes", "exit 0", "exit 7", "killed"].contains(ending));
    let endings = endings.map(|ending| (2, ending)).into_iter().chain(apart.map(|ending| (1, ending)));
    for (together, (ending, status, words)) in endings {
        let timeout = if ending == "deadline" { "3" } else { "120" };
        let output =
            oshrun_apart(2, together, &program).arg(ending).env("UNISONO_TIMEOUT", timeout).output().unwrap();
        assert_ends(&output, status, words);
        let printed = text(&output.stdout);
        let processes: Vec<_> = printed.lines().filter_map(|line| line.rsplit(' ').next()).collect();
        assert!(processes.iter().all(|process| !Path::new("/proc").join(process).exists()), "{printed}");
        assert!(
            !ending.starts_with("exit") || processes.len() == 2,
            "a global exit flushes every PE: {printed}"
        );
    }
    let with = |name, value| oshrun(2, &program).arg("exit 0").env(name, value).output().unwrap();
    assert_ends(
        &with("SHMEM_SYMMETRIC_SIZE", "lots"),
        1,
        &["SHMEM_SYMMETRIC_SIZE has a bad value: \"lots\""],
    );
    assert_ends(&with("SMA_INFO", ""), 0, &["OpenSHMEM 1.6", "SHMEM_DEBUG"]);
}

#[test]
fn output_arrives_whatever_the_pes_inherit() {
    let program = prefix().join("inherited");
    run(tool("oshc++").args(STRICT).arg(sources().join("inherited.cc")).arg("-o").arg(&program));
    for state in ["closed", "closed anew", "unread anew", "deaf anew", "interrupted"] {
        run(oshrun_apart(3, 2, &program).args(state.split(' ')).env("UNISONO_LOG", "info"));
    }
    let printed = text(&oshrun(3, &program).arg("killed").output().unwrap().stdout);
    assert_eq!(["printf of", "cout of"].map(|words| printed.matches(words).count()), [3, 3], "{printed}");
}

#[test]
fn oshrun_keeps_text_as_text_and_explains_its_usage() {
    let script = ["sh", "-c", "printf '%s|%s' \"$NOTE\" \"$0\"", "a 'b' $(c) *"];
    assert_eq!(
        run(tool("oshrun").args(["-x", "NOTE=$HOME; `d`", "-n", "1"]).args(script)),
        "$HOME; `d`|a 'b' $(c) *"
    );
    for (arguments, words) in [
        ("true", "how many PEs"),
        ("-np 2", "name a program"),
        ("-np", "needs a value"),
        ("-np two true", "two"),
    ] {
        assert_ends(&tool("oshrun").args(arguments.split(' ')).output().unwrap(), 2, &[words]);
    }
}
