//! Compiles kernels at run time, through a cache on disk.

mod cache;
mod nvrtc;
mod search;

use std::path::{Path, PathBuf};

use unisono_transport::Result;

use crate::driver;

/// One translation unit, with everything that it includes.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    /// The file name that diagnostics use.
    pub name: &'a str,
    /// The code.
    pub text: &'a str,
    /// Each header's name, as it is included, and its text.
    pub headers: &'a [(&'a str, &'a str)],
    /// Macros, each as `NAME` or `NAME=value`.
    pub defines: &'a [String],
}

/// Gives machine code for `architecture` (90 is sm_90). The compiler is loaded only if `cache` lacks it.
pub fn build(architecture: u32, source: &Source, cache: Option<&Path>) -> Result<Vec<u8>> {
    let options = nvrtc::options(architecture, source.defines);
    let compile = || nvrtc::compile(source, &options);
    match cache {
        Some(directory) => cache::Entry::new(directory, key(source, &options)).read_or_make(compile),
        None => compile(),
    }
}

/// The user's cache directory for kernels, by the XDG convention.
pub fn default_cache() -> Option<PathBuf> {
    let absolute = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(base.join("unisono/kernels"))
}

/// The driver stands in for the compiler's version, which cannot be had without loading it.
fn key(source: &Source, options: &[String]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    let mut add = |part: &[u8]| _ = hasher.update(&part.len().to_le_bytes()).update(part);
    if let Some(driver) = driver::identity() {
        add(driver.library.as_os_str().as_encoded_bytes());
        add(&driver.version.to_le_bytes());
    }
    add(options.join("\0").as_bytes());
    for (name, text) in [(source.name, source.text)].iter().chain(source.headers) {
        add(name.as_bytes());
        add(text.as_bytes());
    }
    hasher.finalize()
}
