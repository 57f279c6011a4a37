//! The table of `UNISONO_*` variables, and how each is read.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Once;
use std::time::Duration;

use unisono_bootstrap::Key;
use unisono_bootstrap::log::{self, Level};
use unisono_net::link::LinkKind;
use unisono_plan::{Algorithm, Protocol};

use crate::shmem::Backend;
use crate::{Result, UniqueId, refuse};

/// One variable.
pub struct Setting {
    /// Its name in the environment.
    pub name: &'static str,
    /// What it takes.
    pub values: &'static str,
    /// What holds when it is not set.
    pub default: &'static str,
    /// What it does.
    pub meaning: &'static str,
    read: fn(&mut Settings, &str) -> Result<(), String>,
}

impl Setting {
    /// Whether its value lets a process join the job, and so is never shown.
    pub fn is_secret(&self) -> bool {
        ["UNISONO_ID", "UNISONO_SECRET"].contains(&self.name)
    }
}

/// Defines the table and the struct that it fills from one list, so that they cannot differ.
macro_rules! settings {
    ($($name:ident => $field:ident: $type:ty = $parse:expr, $values:literal, $default:literal, $meaning:literal;)*) => {
        /// The variables' values: `None` where one is not set, or is empty.
        #[derive(Clone, Debug, Default)]
        pub struct Settings {
            $(#[doc = $meaning] pub $field: Option<$type>,)*
        }

        /// Every variable.
        pub const SETTINGS: &[Setting] = &[$(Setting {
            name: stringify!($name),
            values: $values,
            default: $default,
            meaning: $meaning,
            read: |settings, text| $parse(text).map(|value| settings.$field = Some(value)),
        },)*];
    };
}

settings! {
    UNISONO_ALGO => algorithm: &'static Algorithm = parsed, "an algorithm's name", "the fastest",
        "Uses this algorithm for every collective that it serves, in whatever order it reduces.";
    UNISONO_PROTO => protocol: Protocol = parsed, "`ll`, `ll128` or `simple`", "the fastest",
        "Uses this protocol wherever the links allow it.";
    UNISONO_REPRODUCIBLE => reproducible: bool = switch, "on or off", "on",
        "Keeps float reductions in the canonical order. Off admits every algorithm.";
    UNISONO_TUNING => tuning: PathBuf = parsed, "a file, or `off`", "this machine's file, if any",
        "The measurements from `unisono tune` that selection follows.";
    UNISONO_MAX_BLOCKS => max_blocks: u32 = positive, "a number from 1", "by placement",
        "The most GPU blocks that a rank's calls may occupy.";
    UNISONO_HOST_STAGING => host_staging: bool = switch, "on or off", "off",
        "Moves data between GPU ranks through pinned host memory, even where there is peer access.";
    UNISONO_GRAPH_MIXING => graph_mixing: bool = switch, "on or off", "on",
        "Orders a graph's replays against the communicator's calls on other streams. Off saves each graph two nodes.";
    UNISONO_SHMEM_BACKEND => shmem_backend: Backend = parsed, "`ipc` or `ro`", "`ipc` where it works",
        "How kernels reach other PEs' symmetric heaps.";
    UNISONO_LINK => link: LinkKind = parsed, "`auto`, `tcp`, `fabric` or `plugin`", "`auto`",
        "What carries data between machines.";
    UNISONO_HOST_ID => host_id: String = folded, "any name", "found by trying",
        "The machine that this rank takes itself to be on. Ranks with different values share no memory.";
    UNISONO_TIMEOUT => timeout: Duration = duration, "a duration",
        "`30m` in the Rust and Python APIs, and none through NCCL's and OpenSHMEM's interfaces, which only warn",
        "How long a late rank is waited for. 0 is for ever.";
    UNISONO_LOG => log: Level = level, "`off`, `warn` or `info`", "`warn`",
        "What is written to standard error. A Rust program that has a logger for the `log` crate gets there the lines that it enables.";
    UNISONO_TRACE => trace: PathBuf = parsed, "a directory", "no trace",
        "Where each rank records all its calls and kernels, for `unisono trace`.";
    UNISONO_CACHE => cache: PathBuf = parsed, "a directory", "`~/.cache/unisono/kernels`",
        "Where compiled kernels are kept.";
    UNISONO_SECRET => secret: Key = parsed, "any text", "none",
        "A key that every process of the job must have. TCP traffic is encrypted under it, and it is never sent.";
    UNISONO_ID => id: UniqueId = parsed, "256 hexadecimal digits", "from the launcher",
        "The job's unique id. `unisono run` sets it.";
    UNISONO_RANK => rank: usize = number, "a number from 0", "from the launcher",
        "This process's rank. `unisono run` sets it.";
    UNISONO_RANKS => ranks: usize = number, "a number from 1", "from the launcher",
        "How many ranks the job has. `unisono run` sets it.";
}

impl Settings {
    /// Reads the environment. The first call warns of `UNISONO_*` names that are not in the table.
    pub fn from_env() -> Result<Self> {
        static WARNED: Once = Once::new();
        let (settings, unknown) = Self::read(std::env::vars_os())?;
        if let Some(level) = settings.log {
            start_log(level, None);
        }
        WARNED.call_once(|| {
            for name in unknown {
                let known: Vec<_> = SETTINGS.iter().map(|setting| setting.name).collect();
                log::warn!("{name} is not a setting, and is ignored; the settings are {}", known.join(", "));
            }
        });
        Ok(settings)
    }

    /// `UNISONO_HOST_ID` alone, for a rank that must tell its peers of another variable's bad value.
    pub(crate) fn host_from_env() -> Option<String> {
        Self::read(std::env::vars_os().filter(|(name, _)| name == "UNISONO_HOST_ID")).ok()?.0.host_id
    }

    /// Also gives the names that look like settings but are none.
    fn read(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<(Self, Vec<String>)> {
        let (mut settings, mut unknown) = (Self::default(), Vec::new());
        for (name, value) in variables {
            let Some(name) = name.to_str().filter(|name| name.starts_with("UNISONO_")) else { continue };
            let Some(setting) = SETTINGS.iter().find(|setting| setting.name == name) else {
                unknown.push(name.to_owned());
                continue;
            };
            let outcome = match value.to_str().map(str::trim) {
                Some("") => Ok(()),
                Some(text) => (setting.read)(&mut settings, text),
                None if setting.is_secret() => Err("it is not UTF-8".into()),
                None => Err(format!("{value:?} is not UTF-8")),
            };
            if let Err(problem) = outcome {
                refuse!(InvalidArgument, "{name} has a bad value: {problem}");
            }
        }
        Ok((settings, unknown))
    }
}

/// Starts the log, unless that has been done. `UNISONO_LOG` wins over a front end's `fallback`.
pub fn start_log(fallback: Level, file: Option<File>) {
    static STARTED: Once = Once::new();
    let wanted = std::env::var("UNISONO_LOG").ok().and_then(|text| level(text.trim()).ok());
    STARTED.call_once(|| log::configure(wanted.unwrap_or(fallback), file));
}

fn parsed<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|cause: T::Err| cause.to_string())
}

fn folded(text: &str) -> Result<String, String> {
    Ok(text.to_lowercase())
}

fn number(text: &str) -> Result<usize, String> {
    text.parse().map_err(|_| format!("{text:?} is not a whole number"))
}

fn positive(text: &str) -> Result<u32, String> {
    text.parse().ok().filter(|&number| number > 0).ok_or_else(|| format!("{text:?} is not a number from 1"))
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err(format!("{text:?} is neither on (1, yes, true) nor off (0, no, false)")),
    }
}

fn level(text: &str) -> Result<Level, String> {
    match text.to_lowercase().as_str() {
        "off" => Ok(Level::Off),
        "warn" | "warning" => Ok(Level::Warn),
        "info" => Ok(Level::Info),
        _ => Err(format!("{text:?} is no level; choose from off, warn, info")),
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    let amount = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[amount.len()..].to_lowercase().as_str() {
        "ms" => Some(0.001),
        "" | "s" | "sec" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "minute" | "minutes" => Some(60.0),
        "h" | "hour" | "hours" => Some(3600.0),
        _ => None,
    };
    (amount.trim_end().parse::<f64>().ok().zip(unit))
        .and_then(|(amount, unit)| Duration::try_from_secs_f64(amount * unit).ok())
        .ok_or_else(|| format!("{text:?} is not a duration such as 30, 30s or 5m"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<Settings> {
        Ok(Settings::read([(name.into(), value.into())].into_iter())?.0)
    }

    #[test]
    fn values_ignore_case_and_spaces() {
        assert_eq!(read("UNISONO_ALGO", " Two_Shot\r\n").unwrap().algorithm.unwrap().name, "two-shot");
        assert_eq!(read("UNISONO_PROTO", "LL128").unwrap().protocol, Some(Protocol::LL128));
        assert_eq!(read("UNISONO_REPRODUCIBLE", "False ").unwrap().reproducible, Some(false));
        assert_eq!(read("UNISONO_LOG", "INFO").unwrap().log, Some(Level::Info));
        assert_eq!(read("UNISONO_MAX_BLOCKS", " ").unwrap().max_blocks, None);
        for (text, milliseconds) in
            [("30", 30_000), ("30S", 30_000), ("5 m", 300_000), (".5s", 500), ("0", 0)]
        {
            assert_eq!(read("UNISONO_TIMEOUT", text).unwrap().timeout.unwrap().as_millis(), milliseconds);
        }
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        let timeouts = ["-1", "soon", "5 weeks", "1e400", "nan"].map(|value| ("UNISONO_TIMEOUT", value));
        let others = [("UNISONO_ALGO", "shrub"), ("UNISONO_MAX_BLOCKS", "0"), ("UNISONO_HOST_STAGING", "2")];
        for (name, value) in timeouts.into_iter().chain(others) {
            let message = read(name, value).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(value), "{message}");
        }
    }

    #[test]
    fn the_secret_is_never_shown() {
        assert!(!format!("{:?}", read("UNISONO_SECRET", "sesame").unwrap()).contains("sesame"));
        let value = std::os::unix::ffi::OsStringExt::from_vec(b"sesame\xff".into());
        let error = Settings::read([("UNISONO_SECRET".into(), value)].into_iter()).unwrap_err().to_string();
        assert!(error.contains("UNISONO_SECRET") && !error.contains("sesame"), "{error}");
    }

    #[test]
    fn unknown_names_are_noticed() {
        let variables = ["UNISONO_TIMEOUTS", "HOME"].map(|name| (name.into(), "1".into()));
        assert_eq!(Settings::read(variables.into_iter()).unwrap().1, ["UNISONO_TIMEOUTS"]);
    }
}
