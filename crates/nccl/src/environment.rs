//! Reads the `NCCL_*` variables that mean something here. No value of theirs that is merely advice fails a job.

use std::ffi::CStr;
use std::fs::File;
use std::sync::Once;

use unisono::internal::log::{self, Level};
use unisono::internal::{Settings, start_log};
use unisono::{Result, UniqueId};

use crate::abi::VERSION;
use crate::status::invalid_argument;

/// All that are honoured.
pub const VARIABLES: [&CStr; 10] = [
    c"NCCL_ALGO",
    c"NCCL_COMM_ID",
    c"NCCL_DEBUG",
    c"NCCL_DEBUG_FILE",
    c"NCCL_MAX_CTAS",
    c"NCCL_MAX_NCHANNELS",
    c"NCCL_MIN_CTAS",
    c"NCCL_MIN_NCHANNELS",
    c"NCCL_PROTO",
    c"NCCL_SOCKET_IFNAME",
];

/// The levels of `NCCL_DEBUG`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verbosity {
    Quiet,
    Version,
    Warn,
    Info,
}

/// Without surrounding spaces, and `None` if that leaves nothing.
pub fn text(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// NCCL takes 0 and negative numbers to mean that there is no limit.
pub fn positive(name: &str) -> Option<u32> {
    let value = text(name)?;
    let number =
        value.parse::<i64>().inspect_err(|_| log::warn!("{name} is ignored: {value:?} is not a number"));
    number.ok().filter(|&number| number > 0).map(|number| number.try_into().unwrap_or(u32::MAX))
}

/// The id that `NCCL_COMM_ID` names, or else a fresh one.
pub fn unique_id() -> Result<UniqueId> {
    let Some(address) = text("NCCL_COMM_ID") else { return UniqueId::new() };
    let parts = address.rsplit_once(':').filter(|(host, _)| !host.is_empty());
    let (host, port) = (parts.and_then(|(host, port)| Some((host, port.trim().parse::<u16>().ok()?))))
        .ok_or_else(|| invalid_argument(format!("NCCL_COMM_ID is {address:?}, but must be HOST:PORT")))?;
    UniqueId::at(&format!("NCCL_COMM_ID {}:{port}", host.trim().to_lowercase()), host, port)
}

/// Starts the log and says which library this is, the first time.
pub fn announce() {
    static ANNOUNCED: Once = Once::new();
    ANNOUNCED.call_once(|| {
        start_log(level(), log_file());
        if verbosity() >= Verbosity::Version {
            let (major, minor, patch) = (VERSION / 10000, VERSION / 100 % 100, VERSION % 100);
            let ours = env!("CARGO_PKG_VERSION");
            log::write(
                Level::Info,
                format_args!("NCCL version {major}.{minor}.{patch}, served by unisono {ours}"),
            );
        }
    });
}

/// Follows the variables as they are now.
pub fn restart_log() {
    announce();
    let own = Settings::from_env().ok().and_then(|settings| settings.log);
    log::configure(own.unwrap_or_else(level), log_file());
}

/// Whether the errors that calls return are also logged.
pub fn logs_errors() -> bool {
    announce();
    verbosity() >= Verbosity::Warn || log::enabled(Level::Info)
}

fn verbosity() -> Verbosity {
    match text("NCCL_DEBUG").unwrap_or_default().to_uppercase().as_str() {
        "VERSION" => Verbosity::Version,
        "WARN" => Verbosity::Warn,
        "INFO" | "ABORT" | "TRACE" => Verbosity::Info,
        _ => Verbosity::Quiet,
    }
}

fn level() -> Level {
    if verbosity() == Verbosity::Info { Level::Info } else { Level::Warn }
}

/// Appends, so that ranks which share a file keep each other's lines.
fn log_file() -> Option<File> {
    let pattern = text("NCCL_DEBUG_FILE").filter(|_| verbosity() > Verbosity::Quiet)?;
    let path = expand(&pattern, &log::host_name(), std::process::id());
    let file = File::options().create(true).append(true).open(&path);
    file.inspect_err(|cause| log::warn!("NCCL_DEBUG_FILE is ignored: cannot open {path:?}: {cause}")).ok()
}

fn expand(pattern: &str, host: &str, process: u32) -> String {
    let fill = |piece: &str| piece.replace("%p", &process.to_string()).replace("%h", host);
    pattern.split("%%").map(fill).collect::<Vec<_>>().join("%")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_log_file_is_named_after_its_host_and_process() {
        assert_eq!(super::expand("/logs/%h.%p.%%p.%x%", "node", 7), "/logs/node.7.%p.%x%");
    }
}
