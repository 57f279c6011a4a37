//! Builds the strict double of libfabric in `simulator/fabric`, which says what it demands and what can be planted.

use std::path::PathBuf;
use std::process::Command;

use crate::debian;
use crate::setup::{once, prepend, repository, run, target};

/// A libfabric for ranks that are threads of one process.
#[derive(Debug)]
pub struct FabricDouble(PathBuf);

impl FabricDouble {
    /// `None`, and the test is skipped, without libfabric's headers.
    pub fn build() -> Option<Self> {
        debian(&["libfabric-dev"]).then_some(())?;
        let (source, directory) = (repository().join("simulator/fabric/fabric.cc"), target().join("fabric"));
        once(&directory, &std::fs::read_to_string(&source).expect("the checkout has the double"), || {
            let mut compile = Command::new("g++");
            compile.args(["-std=c++17", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]).arg(&source);
            run(compile.arg("-o").arg(directory.join("libfabric.so.1")));
        });
        Some(Self(directory))
    }

    /// Makes the command use it as this provider, with a planted fault unless that is empty.
    pub fn apply(&self, command: &mut Command, provider: &str, plant: &str) {
        prepend(command, "LD_LIBRARY_PATH", &self.0);
        command.env("SIMULATED_FABRIC", provider).env("SIMULATED_FABRIC_PLANT", plant);
    }
}
