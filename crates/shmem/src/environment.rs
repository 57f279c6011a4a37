//! The `SHMEM_*` variables.

use std::io::Write;

use unisono::Result;
use unisono::internal::{log, start_log};
use unisono::shmem::Options;

use crate::invalid;

const VARIABLES: [(&str, &str); 4] = [
    ("VERSION", "if set, the library's version is printed at start-up"),
    ("INFO", "if set, this text is printed at start-up"),
    (
        "SYMMETRIC_SIZE",
        "the size of each PE's heap, such as 512M; by default its share of the memory that the job may use",
    ),
    ("DEBUG", "if set, the library says what it chooses, and why"),
];

/// `SMA_` is the deprecated prefix.
fn variable(name: &str) -> Option<String> {
    let value = ["SHMEM_", "SMA_"].iter().find_map(|prefix| std::env::var_os(format!("{prefix}{name}")))?;
    Some(value.to_string_lossy().into_owned())
}

/// Reads the variables, and on PE 0 prints what they ask for.
pub fn options(pe: usize) -> Result<Options> {
    if variable("DEBUG").is_some() {
        start_log(log::Level::Info, None);
    }
    let mut text = String::new();
    if variable("VERSION").or(variable("INFO")).is_some() {
        text += concat!("unisono ", env!("CARGO_PKG_VERSION"), ", OpenSHMEM 1.6\n");
    }
    if variable("INFO").is_some() {
        text.extend(VARIABLES.map(|(name, meaning)| format!("  SHMEM_{name}: {meaning}\n")));
    }
    if pe == 0 {
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
    with_size(Options::new(), "SHMEM_SYMMETRIC_SIZE", variable("SYMMETRIC_SIZE"))
}

/// Sets the heap's size from a variable's value, unless that is missing or blank.
pub fn with_size(options: Options, name: &str, value: Option<String>) -> Result<Options> {
    let Some(text) = value.filter(|text| !text.trim().is_empty()) else { return Ok(options) };
    let bad = || invalid(format!("{name} has a bad value: {text:?} is not a size such as 512M or 1.5G"));
    Ok(options.bytes(size(&text).ok_or_else(bad)?))
}

/// As OpenSHMEM has it, whatever follows the unit's first letter is ignored.
fn size(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase();
    let (amount, unit) = text.split_at(text.find(|letter| "bkmgt".contains(letter)).unwrap_or(text.len()));
    let power = unit.chars().next().map_or(Some(0), |letter| "bkmgt".find(letter))?;
    let bytes = (amount.trim_end().parse::<f64>().ok()? * 1024f64.powi(power as i32)).ceil();
    (0.0..isize::MAX as f64).contains(&bytes).then_some(bytes as usize)
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [
            ("20m", 20 << 20),
            ("3.1M", 3_250_586),
            (" .5 GiB\r\n", 1 << 29),
            ("20kk", 20 << 10),
            ("1e3", 1000),
            ("64B", 64),
        ] {
            assert_eq!(super::size(text), Some(bytes), "{text}");
        }
        for text in ["lots", "-1M", "5x", "M", "1e30", "nan", "1,5G"] {
            assert_eq!(super::size(text), None, "{text}");
        }
    }
}
