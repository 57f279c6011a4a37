//! The library's log: whole lines, on standard error or in a file.

use std::fmt;
use std::fs::File;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use crate::os::process::escape;
pub use crate::os::process::host_name;
pub use crate::{info, warn};
use crate::{lock, standard};

/// How much is logged. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Nothing.
    Off,
    /// What the user should act on.
    #[default]
    Warn,
    /// Also what the library chose, and why.
    Info,
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);
static FILE: Mutex<Option<Arc<File>>> = Mutex::new(None);

/// Sets the level and the destination for the whole process. No file means standard error.
pub fn configure(level: Level, file: Option<File>) {
    *lock(&FILE) = file.map(Arc::new);
    LEVEL.store(level as u8, Ordering::Relaxed);
}

/// Whether lines of `level` are written.
#[inline]
pub fn enabled(level: Level) -> bool {
    level != Level::Off && level as u8 <= LEVEL.load(Ordering::Relaxed)
}

#[doc(hidden)]
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    let tag = if level == Level::Warn { "WARN" } else { "INFO" };
    let prefix = format!("unisono {tag} [{}:{}]", host_name(), std::process::id());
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
