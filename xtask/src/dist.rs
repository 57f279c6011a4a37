//! Builds the install prefix, which works wherever it is copied.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use unisono_testkit::repository;

use crate::shell::{Result, cargo, files, run};

/// Each directory of files that are installed as they are, and where in the prefix they go.
const PACKAGES: [(&str, &str); 3] =
    [("include", "include"), ("crates/nccl/package", "lib"), ("crates/shmem/package", "")];
const PROGRAMS: [(&str, &str); 4] = [
    ("unisono", "bin/unisono"),
    ("libunisono_shim.so", "lib/libunisono_shim.so"),
    ("libnccl.so", "lib/libnccl.so.2"),
    ("libshmem.so", "lib/libshmem.so"),
];

pub fn dist() -> Result {
    fill("dist", "release", &[])
}

/// With the module among the packages, their dependencies get the features with which maturin then builds it.
pub fn wheel_prefix(profile: &str) -> Result {
    fill("crates/python/unisono/prefix", profile, &["--package", "unisono-python"])
}

fn fill(prefix: &str, profile: &str, more_packages: &[&str]) -> Result {
    let target = repository().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    let mut build =
        cargo("build --locked --package unisono-cli --package unisono-nccl --package unisono-shmem");
    build.args(["--package", "unisono-shim"]);
    run(build.args(more_packages).args(["--profile", profile, "--target-dir"]).arg(&target))?;

    let built = target.join(if profile == "dev" { "debug" } else { profile });
    let mut copies: Vec<(PathBuf, PathBuf)> = PROGRAMS.map(|(from, to)| (built.join(from), to.into())).into();
    for (package, directory) in PACKAGES {
        for file in files(package)? {
            let place = Path::new(directory).join(file.strip_prefix(package).expect("it was found there"));
            copies.push((file, place));
        }
    }
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        copies.push((licence.into(), Path::new("share/doc/unisono").join(licence)));
    }

    // A program may have the old library mapped, so its files are replaced and never overwritten.
    let prefix = repository().join(prefix);
    let assemble = || -> io::Result<()> {
        if prefix.exists() {
            fs::remove_dir_all(&prefix)?;
        }
        for (from, to) in &copies {
            let to = prefix.join(to);
            fs::create_dir_all(to.parent().expect("it lies in the prefix"))?;
            fs::copy(repository().join(from), to)?;
        }
        ["libnccl.so", "librccl.so", "librccl.so.1"]
            .iter()
            .try_for_each(|name| symlink("libnccl.so.2", prefix.join("lib").join(name)))
    };
    assemble().map_err(|cause| format!("cannot fill {}: {cause}", prefix.display()))?;
    run(std::process::Command::new("strip").args(PROGRAMS.map(|(_, place)| prefix.join(place))))?;
    eprintln!("The install prefix is {}", prefix.display());
    Ok(())
}
