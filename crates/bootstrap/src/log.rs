//! The library's log. A line goes to the program's own logger if that wants it, and else to standard error or a file.
//!
//! The library installs no logger, since a process can have only one.

use std::fmt;
use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

pub use log::LevelFilter as Level;

use crate::os::process::escape;
pub use crate::os::process::host_name;
pub use crate::{info, warn};
use crate::{lock, standard};

const TARGET: &str = "unisono";

static LEVEL: AtomicUsize = AtomicUsize::new(Level::Warn as usize);
static FILE: Mutex<Option<Arc<File>>> = Mutex::new(None);

/// Sets the level and the destination for the whole process. No file means standard error.
pub fn configure(level: Level, file: Option<File>) {
    *lock(&FILE) = file.map(Arc::new);
    LEVEL.store(level as usize, Ordering::Relaxed);
}

/// Whether lines of `level` are written.
#[inline]
pub fn enabled(level: Level) -> bool {
    level != Level::Off && level as usize <= LEVEL.load(Ordering::Relaxed) || for_logger(level).is_some()
}

fn for_logger(level: Level) -> Option<log::Level> {
    level.to_level().filter(|&level| log::log_enabled!(target: TARGET, level))
}

#[doc(hidden)]
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    if let Some(level) = for_logger(level) {
        return log::log!(target: TARGET, level, "{message}");
    }
    let prefix = format!("unisono {level} [{}:{}]", host_name(), std::process::id());
    let text: String =
        message.to_string().lines().map(|line| format!("{prefix} {}\n", escape(line))).collect();
    let file = lock(&FILE).clone();
    // One write keeps the lines of different ranks apart. A log that cannot be written must not fail the job.
    let _ = match file {
        Some(file) => standard::write_all(file, text.as_bytes()),
        None => standard::write_all(std::io::stderr(), text.as_bytes()),
    };
}

/// Logs something that the user should act on. Takes the arguments of `format!`.
#[macro_export]
macro_rules! warn {
    ($($argument:tt)+) => {
        if $crate::log::enabled($crate::log::Level::Warn) {
            $crate::log::write($crate::log::Level::Warn, ::std::format_args!($($argument)+))
        }
    };
}

/// Logs what the library chose, and why. Takes the arguments of `format!`.
#[macro_export]
macro_rules! info {
    ($($argument:tt)+) => {
        if $crate::log::enabled($crate::log::Level::Info) {
            $crate::log::write($crate::log::Level::Info, ::std::format_args!($($argument)+))
        }
    };
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_stay_text() {
        assert_eq!(super::escape("nöde\n\x1b[2J"), "nöde\\n\\u{1b}[2J");
    }
}
