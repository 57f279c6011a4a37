//! Finds the process's network plugin, where NCCL would.

use std::ptr::NonNull;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use unisono_bootstrap::info;
use unisono_pci::site;

use super::abi::{Api, Device, Object, VERSIONS};

pub const DEFAULT_FILE: &str = "libnccl-net.so";

/// A plugin that has been initialised, and stays so.
pub struct Plugin {
    pub api: Api,
    /// At least one.
    pub devices: Vec<Device>,
}

/// `None` if there is no plugin and none was asked for.
pub fn plugin() -> &'static Result<Option<Plugin>, String> {
    static PLUGIN: OnceLock<Result<Option<Plugin>, String>> = OnceLock::new();
    PLUGIN.get_or_init(search)
}

/// Whether `NCCL_NET` names this network.
pub fn is_network(name: &str) -> bool {
    network().is_some_and(|network| network.eq_ignore_ascii_case(name))
}

fn network() -> Option<String> {
    site::variable("NCCL_NET").map(|name| name.trim().to_owned()).filter(|name| !name.is_empty())
}

fn search() -> Result<Option<Plugin>, String> {
    if is_network("Socket") {
        return Ok(None);
    }
    // An empty list asks for none.
    let list = std::env::var("NCCL_NET_PLUGIN").ok().or_else(|| site::variable("NCCL_NET_PLUGIN"));
    let names = list.as_deref().unwrap_or(DEFAULT_FILE).split(',').map(str::trim);
    let mut problems = Vec::new();
    for name in names.filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case("none")) {
        match load(name) {
            Err(cause) if list.is_none() && cause.starts_with(&format!("{DEFAULT_FILE}: cannot open")) => {}
            Err(cause) => problems.push(format!("the network plugin {name} cannot be loaded ({cause})")),
            Ok(library) => match start(name, library) {
                Ok(Some(plugin)) => return Ok(Some(plugin)),
                Ok(None) => {}
                Err(problem) => problems.push(problem),
            },
        }
    }
    // That is NCCL's name for its own use of RDMA cards, whose place the fabric takes.
    if let Some(network) = network().filter(|_| !is_network("IB") && problems.is_empty()) {
        problems.push(format!(
            "NCCL_NET is {network:?}, and no plugin of that name was found; see NCCL_NET_PLUGIN"
        ));
    }
    if problems.is_empty() { Ok(None) } else { Err(problems.join("; and ")) }
}

/// A name is a file's, or else stands for `libnccl-net-NAME.so`.
fn load(name: &str) -> Result<Library, String> {
    let open = |file: &str| {
        // SAFETY: the user has chosen the plugin, and NCCL would load it too.
        unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) }.map_err(|cause| cause.to_string())
    };
    match name {
        _ if name.eq_ignore_ascii_case("STATIC_PLUGIN") => Ok(Library::this()),
        _ if name.contains('/') || name.starts_with("lib") && name.ends_with(".so") => open(name),
        _ => open(name).or_else(|_| open(&format!("libnccl-net-{name}.so"))),
    }
}

/// `None` if `NCCL_NET` asks for another.
fn start(file: &str, library: Library) -> Result<Option<Plugin>, String> {
    // Its threads and exit handlers may outlive any use of it.
    let library = std::mem::ManuallyDrop::new(library);
    let table = |version: u32| {
        // SAFETY: only the symbol's address is taken.
        let symbol = unsafe { library.get::<*mut Object>(format!("ncclNetPlugin_v{version}").as_bytes()) };
        Some((NonNull::new(*symbol.ok()?)?, version))
    };
    let Some((table, version)) = VERSIONS.rev().find_map(table) else {
        let (oldest, newest) = VERSIONS.into_inner();
        let found = (1..100).rev().find_map(table).map_or(
            "no interface that NCCL knows".to_owned(),
            |(_, version)| {
                format!(
                    "version {version} of the interface, which is too {}",
                    if version < oldest { "old" } else { "new" }
                )
            },
        );
        return Err(format!(
            "the network plugin {file} has {found}; install one for any of versions {oldest} to {newest}"
        ));
    };
    // SAFETY: the symbol's name states its type.
    let api = unsafe { Api::new(table, version) };
    if network().is_some() && !is_network(&api.name()) {
        return Ok(None);
    }
    // SAFETY: this is its first initialisation, whose context is never finalised.
    let found = unsafe { api.init(0).and_then(|_| api.devices()) };
    let (devices, offloading): (Vec<_>, Vec<_>) = found
        .map_err(|error| format!("{error}, in {file}"))?
        .into_iter()
        .partition(|device| !device.needs_offload);
    if devices.is_empty() {
        let kind = if offloading.is_empty() { "" } else { " that works without NCCL's own kernels" };
        return Err(format!("the network plugin {} has no device{kind}, in {file}", api.name()));
    }
    info!(
        "{file} is the network plugin {}, of version {version}, with {} devices",
        api.name(),
        devices.len()
    );
    Ok(Some(Plugin { api, devices }))
}
