//! `unisono preload --gpus`, on simulated cards.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use unisono_testkit::{Double, c_library, command, repository, run};

fn preload(cards: usize, visible: Option<&str>, arguments: &str) -> Command {
    static COMMAND: OnceLock<PathBuf> = OnceLock::new();
    let mut preload =
        Command::new(COMMAND.get_or_init(|| ["nccl", "shim"].map(c_library).map(|_| command())[0].clone()));
    preload
        .arg("preload")
        .args(arguments.split(' '))
        .envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list)));
    Double::new().devices(cards).apply(&mut preload);
    preload
}

/// Builds the program for this release of the runtime. CUDA 12 has another name for one function.
fn build(directory: &Path, release: u32) -> PathBuf {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    let runtime = format!("libcudart.so.{release}");
    let cc = |source: &str, output: &str, options: &[&str]| {
        let mut cc = Command::new("cc");
        cc.arg(format!("-DPROPERTIES=cudaGetDeviceProperties{}", if release == 12 { "_v2" } else { "" }));
        cc.args(["-Wall", "-Werror", "-o", output, "-I"])
            .arg(repository().join("include"))
            .arg(sources.join(source));
        run(cc.args(options).args(Double::new().c_options()).current_dir(directory));
    };
    cc("stand_ins.c", &runtime, &["-shared", "-fPIC", "-DRUNTIME", &format!("-Wl,-soname,{runtime}")]);
    cc("stand_ins.c", "libnvidia-ml.so.1", &["-shared", "-fPIC"]);
    let nccl = c_library("nccl");
    cc("program.c", "program", &[&runtime, nccl.to_str().unwrap(), "-Wl,--disable-new-dtags,-rpath,$ORIGIN"]);
    directory.join("program")
}

/// The lines of one library, each as its card's number and its memory.
fn seen(printed: &str, library: &str) -> Vec<(u8, u32)> {
    let lines = printed.lines().filter_map(|line| line.strip_prefix(library)?.trim().split_once(' '));
    lines.map(|(card, memory)| (u8::from_str_radix(card, 16).unwrap(), memory.parse().unwrap())).collect()
}

#[test]
fn the_gpus_are_spread_over_the_cards_and_the_variable_chooses_among_them() {
    for release in [12, 13] {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let program = build(directory.path(), release);
        let printed = run(preload(1, None, "--gpus 3").arg(&program));
        assert_eq!(seen(&printed, "cuda"), [(0, 200); 3]);
        assert_eq!(seen(&printed, "nvml"), [(0, 200); 3]);

        let all = [(3, 300), (2, 600), (3, 300)];
        for (list, visible) in [
            (None, &all[..]),
            (Some("1"), &all[1..2]),
            (Some("1, 2,7,0"), &all[1..]),
            (Some("2,0"), &[all[0]; 2]),
            (Some("GPU-"), &all[..1]),
            (Some(""), &[]),
            (Some("3"), &[]),
            (Some("1,1"), &[]),
        ] {
            let printed = run(preload(4, Some("3,2"), "--gpus 3").arg(&program).args(list));
            assert_eq!(
                (seen(&printed, "nvml"), seen(&printed, "cuda")),
                (all.into(), visible.into()),
                "{list:?}"
            );
        }
    }
}

#[test]
fn ranks_in_processes_share_a_card() {
    let mut bench = preload(1, None, "--gpus 2");
    let printed = run(bench
        .arg(command())
        .args("bench --device cuda -n 2 --placement processes -b 8 -e 8 -w 0 -i 1".split(' ')));
    assert!(printed.contains("all-reduce"), "{printed}");
}

#[test]
fn without_the_flag_nothing_is_wrapped() {
    let maps = |arguments| run(&mut preload(1, None, arguments)).contains("libunisono_shim");
    assert!(maps("--gpus 1 cat /proc/self/maps") && !maps("cat /proc/self/maps"));
}

#[test]
fn a_count_that_cannot_be_served_is_refused_before_the_program_starts() {
    let nested = format!("2 {} preload --gpus 2", command().display());
    for (cards, count, status, cause) in [
        (0, "2", 1, "--gpus needs an NVIDIA GPU"),
        (1, "0", 2, "a number of GPUs from 1"),
        (2, "17", 2, "a card takes up to 8 ranks"),
        (1, &nested, 2, "give --gpus once"),
    ] {
        let output = preload(cards, None, &format!("--gpus {count} echo started")).output().unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(status), &[][..]), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
