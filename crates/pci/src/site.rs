//! The `NCCL_*` variables with which sites avoid broken hardware. A value that means nothing is ignored, as in NCCL.

use std::path::PathBuf;
use std::{env, fs};

use crate::Distance;

/// A variable of the environment, or else of the user's `.nccl.conf`, or else of `/etc/nccl.conf`.
pub fn variable(name: &str) -> Option<String> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty());
    let in_files = || {
        let own =
            set("NCCL_CONF_FILE").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
        let mut files = own.into_iter().chain(["/etc/nccl.conf".into()]);
        files.find_map(|file| find(&String::from_utf8_lossy(&fs::read(file).ok()?), name))
    };
    set(name).map(|value| value.to_string_lossy().into_owned()).or_else(in_files)
}

fn find(file: &str, name: &str) -> Option<String> {
    let mut settings = file.lines().filter_map(|line| line.split_once('='));
    settings.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
}

/// The number that a variable starts with.
pub fn number(name: &str) -> Option<u64> {
    leading_number(variable(name)?.trim().trim_start_matches('+'))
}

/// The farthest that a variable such as `NCCL_P2P_LEVEL` allows.
pub fn level(name: &str) -> Option<Distance> {
    Distance::of_level(&variable(name)?)
}

pub(crate) fn leading_number(text: &str) -> Option<u64> {
    let hexadecimal = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    let (text, radix) = hexadecimal.map_or((text, 10), |digits| (digits, 16));
    let digits = text.chars().map_while(|digit| digit.to_digit(radix)).map(u64::from);
    digits.reduce(|number, digit| number.saturating_mul(radix.into()).saturating_add(digit))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_setting_of_a_file_counts_and_a_comment_does_not() {
        let file =
            "#NCCL_P2P_LEVEL=LOC\nNCCL_P2P_LEVELS=1\nnonsense\nNCCL_P2P_LEVEL=NVL\r\nNCCL_P2P_LEVEL=SYS\n";
        assert_eq!(super::find(file, "NCCL_P2P_LEVEL").as_deref(), Some("NVL"));
        assert_eq!(super::find(file, "NCCL_P2P_DISABLE"), None);
    }
}
