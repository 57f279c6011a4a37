//! Lists the places where NVRTC may be installed, best first.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

/// What to hand to the dynamic loader. A bare name finds a library that is loaded or on the loader's path.
///
/// A driver cannot run code from a later major version of the compiler, so those are left out.
pub fn candidates(driver_version: Option<u32>) -> Vec<PathBuf> {
    let majors =
        [13, 12].into_iter().filter(|major| driver_version.is_none_or(|driver| driver / 1000 >= *major));
    let names: Vec<_> =
        majors.map(|major| format!("libnvrtc.so.{major}")).chain(["libnvrtc.so".into()]).collect();
    let loaded = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let directories =
        [vec![PathBuf::new()], toolkits(), beside_loaded(&loaded), in_python_environments(pip_directories)]
            .concat();
    directories.iter().flat_map(|directory| names.iter().map(|name| directory.join(name))).collect()
}

fn toolkits() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(directory_in);
    named.chain(["/usr/local/cuda".into()]).flat_map(|root| [root.join("lib64"), root.join("lib")]).collect()
}

/// Frameworks bring their own copy, in a directory that only their own libraries search.
fn beside_loaded(memory_map: &str) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    for file in memory_map.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))) {
        let is_runtime =
            file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libcudart"));
        let beside_runtime = file.parent().filter(|_| is_runtime).map(Path::to_path_buf);
        let packages = file.ancestors().find_map(|ancestor| match ancestor.file_name()?.to_str()? {
            "nvidia" => ancestor.parent(),
            "site-packages" | "dist-packages" => Some(ancestor),
            _ => None,
        });
        for directory in beside_runtime.into_iter().chain(packages.into_iter().flat_map(pip_directories)) {
            if !directories.contains(&directory) {
                directories.push(directory);
            }
        }
    }
    directories
}

/// Each activated environment's directory of libraries, after those that `within` names among its packages. They
/// serve programs that are not Python's, such as the command line.
pub fn in_python_environments<const N: usize>(within: impl Fn(&Path) -> [PathBuf; N]) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(directory_in) {
        let libraries = prefix.join("lib");
        let entries = fs::read_dir(&libraries).into_iter().flatten().flatten();
        let pythons = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python"));
        directories.extend(pythons.flat_map(|python| within(&python.path().join("site-packages"))));
        directories.push(libraries);
    }
    directories
}

fn pip_directories(packages: &Path) -> [PathBuf; 2] {
    [packages.join("nvidia/cu13/lib"), packages.join("nvidia/cuda_nvrtc/lib")]
}

fn directory_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loaded_runtime_leads_to_the_wheels_beside_it() {
        let map = "7f00-7f10 r-xp 00000000 08:01 12  /my env/nvidia/cuda_runtime/lib/libcudart.so.12\n\
                   7f10-7f20 rw-p 00000000 00:00 0   [heap]\n\
                   7f20-7f30 r-xp 00000000 08:01 13  /usr/lib/libc.so.6\n";
        let expected =
            ["cuda_runtime", "cu13", "cuda_nvrtc"].map(|name| format!("/my env/nvidia/{name}/lib"));
        assert_eq!(beside_loaded(map), expected.map(PathBuf::from));
    }

    #[test]
    fn a_compiler_newer_than_the_driver_is_not_tried() {
        let tries_13 = |driver| candidates(driver).iter().any(|path| path.ends_with("libnvrtc.so.13"));
        assert!(tries_13(None) && tries_13(Some(13000)) && !tries_13(Some(12080)));
    }
}
