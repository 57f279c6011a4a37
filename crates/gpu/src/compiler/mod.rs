//! Compiles kernels at run time, through a cache on disk.

mod cache;
pub(crate) mod device_header;
mod hiprtc;
pub(crate) mod kernels;
mod nvrtc;
pub(crate) mod program;
mod search;

use std::path::{Path, PathBuf};

use unisono_bootstrap::Result;

use crate::driver::{Architecture, Vendor};
pub use search::in_python_environments;

/// The names and texts of some headers in a directory, for a [`Source`].
macro_rules! embedded {
    ($directory:literal: $($name:literal),* $(,)?) => { [$(($name, include_str!(concat!($directory, $name)))),*] };
}
pub(crate) use embedded;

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

/// Gives code that a card of `architecture` loads (90 is sm_90). The compiler is loaded only if `cache` lacks it.
pub fn build(
    architecture: impl Into<Architecture>,
    source: &Source,
    cache: Option<&Path>,
) -> Result<Vec<u8>> {
    let architecture = architecture.into();
    let (vendor, options) = (architecture.vendor(), options(architecture, source.defines));
    let compile = || match architecture {
        Architecture::Sm(capability) => nvrtc::compile(capability, source),
        Architecture::Gfx(_) => hiprtc::compiler()?.compile(source, &options, None),
    };
    match cache {
        Some(directory) => cache::Entry::new(directory, key(vendor, source, &options)).read_or_make(compile),
        None => compile(),
    }
}

/// What the compiler is told. Results must have the host's bits, so nothing may be fused, flushed or approximated.
pub fn options(architecture: Architecture, defines: &[String]) -> Vec<String> {
    match architecture {
        Architecture::Sm(capability) => nvrtc::options(nvrtc::Target::Cubin(capability), defines),
        Architecture::Gfx(_) => hiprtc::options(architecture, defines),
    }
}

/// Which compiler serves a card, and what it makes for it: `NVRTC 12.8 compiles for sm_100`.
pub fn describe(architecture: impl Into<Architecture>) -> Result<String> {
    Ok(match architecture.into() {
        Architecture::Sm(capability) => {
            let (compiler, target) = nvrtc::choose(capability)?;
            format!("{compiler} compiles for {target}")
        }
        architecture => format!("{} compiles for {architecture}", hiprtc::compiler()?),
    })
}

fn with_defines(fixed: impl IntoIterator<Item = String>, defines: &[String]) -> Vec<String> {
    fixed.into_iter().chain(defines.iter().map(|define| format!("-D{define}"))).collect()
}

/// The user's cache directory for kernels, by the XDG convention.
pub fn default_cache() -> Option<PathBuf> {
    let absolute = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(base.join("unisono/kernels"))
}

/// The driver stands in for the compiler's version, which cannot be had without loading it.
fn key(vendor: Vendor, source: &Source, options: &[String]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    let mut add = |part: &[u8]| _ = hasher.update(&part.len().to_le_bytes()).update(part);
    if let Some(driver) = vendor.identity() {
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
