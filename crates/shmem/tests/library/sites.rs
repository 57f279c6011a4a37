//! OpenSHMEM programs under the tools and the limits of the sites where they run.

use std::path::{Path, PathBuf};
use std::process::Command;

use unisono_testkit::debian;

use crate::{assert_ends, oshrun, oshrun_apart, prefix, run, sources, text, tool};

fn build(source: &str, name: &str, flags: &str) -> PathBuf {
    let program = prefix().join(format!("{source} {name}"));
    let source = sources().join(source).with_extension("c");
    run(tool("oshcc").arg(source).args(flags.split_whitespace()).args(["-pthread", "-o"]).arg(&program));
    program
}

#[test]
fn variables_are_symmetric_in_any_layout() {
    let sections = "-Wl,--section-start=.between=0x20000000,--section-start=.apart=0x40000000";
    let mut layouts = vec![
        ("sections", sections.to_owned()),
        ("fixed", format!("-no-pie {sections},-z,norelro")),
        ("pages", "-Wl,-z,max-page-size=0x200000,-z,now".to_owned()),
        ("sanitized", "-g -fsanitize=address,undefined".to_owned()),
    ];
    layouts.extend(cfg!(target_arch = "x86_64").then(|| ("medium", "-mcmodel=medium".to_owned())));
    for (name, flags) in layouts {
        run(&mut oshrun_apart(3, 2, &build("layout", name, &flags)));
    }
}

#[test]
fn valgrind_finds_no_error() {
    if debian(&["valgrind"]) {
        let program = build("layout", "checked", "-g");
        run(oshrun(2, Path::new("valgrind")).args(["--quiet", "--error-exitcode=9"]).arg(program));
    }
}

#[test]
fn the_default_heap_fits_the_limits_and_a_larger_one_is_explained() {
    let program = build("layout", "limited", "");
    for limit in ["-v 2000000", "-f 200000"] {
        let mut job = oshrun(3, Path::new("sh"));
        job.args(["-c", &format!("ulimit {limit}; exec \"$0\"")]).arg(&program);
        run(&mut job);
        assert_ends(&job.env("SHMEM_SYMMETRIC_SIZE", "1G").output().unwrap(), 1, &["SHMEM_SYMMETRIC_SIZE"]);
    }
}

#[test]
fn large_blocks_give_their_pages_back_and_a_full_heap_is_named_once() {
    let output = oshrun(2, &build("pages", "", "")).output().unwrap();
    assert_ends(&output, 0, &["no room for 1125899906842624 more"]);
    assert_eq!(text(&output.stderr).matches("SHMEM_SYMMETRIC_SIZE").count(), 1);
}

#[test]
fn a_program_that_calls_mpi_is_sent_to_mpirun() {
    if !debian(&["libopenmpi-dev", "openmpi-bin"]) {
        return;
    }
    let program =
        build("hybrid", "", &run(Command::new("pkg-config").args(["--cflags", "--libs", "ompi-c"])));
    let local =
        [("OMPI_MCA_btl", "self,vader"), ("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_oob_tcp_if_include", "lo")];
    run(oshrun(2, &program).arg("never"));
    for order in ["before", "after"] {
        let mut job = oshrun(2, &program);
        job.arg(order).envs(local).env("OMPI_MCA_ess_singleton_isolated", "1");
        assert_ends(&job.output().unwrap(), 1, &["start it with mpirun"]);
    }
    let mut mpirun = Command::new("mpirun.openmpi");
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "-np", "2"]).arg(&program).arg("after");
    run(mpirun.envs(local).env_remove("LD_LIBRARY_PATH"));
}

#[test]
fn a_static_link_is_refused_in_one_sentence() {
    let output = tool("oshcc").arg("-static").arg(sources().join("layout.c")).output().unwrap();
    assert_ends(&output, 1, &["link without -static"]);
    assert_eq!(text(&output.stderr).lines().count(), 1);
}
