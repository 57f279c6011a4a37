//! Reads and writes names, sizes and durations as people type them.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A value that JSON holds as the text that it prints and parses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Named<T>(pub T);

impl<T: Display> Display for Named<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0.to_string())
    }
}

impl<T: FromStr> FromStr for Named<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.parse().map(Self)
    }
}

impl<T: Display> Serialize for Named<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Named<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// A size as people write it, such as `1.5 MiB`.
pub fn size(bytes: f64) -> String {
    let power = ((bytes.max(1.0).log2() / 10.0) as usize).min(4);
    let scaled = bytes / f64::from(1024).powi(power as i32);
    format!("{} {}", (scaled * 10.0).round() / 10.0, ["B", "KiB", "MiB", "GiB", "TiB"][power])
}

/// A number with its noun, such as `1 rank` or `2 ranks`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Reads a size such as `4096`, `64M`, `64 MB` or `0.5GiB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = quantity(text, |unit| {
        let prefix = unit.strip_suffix("ib").filter(|prefix| !prefix.is_empty());
        let prefix = prefix.or(unit.strip_suffix('b')).unwrap_or(unit);
        let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?;
        Some(1024f64.powi(power as i32))
    });
    bytes.map(|bytes| bytes.round() as usize).ok_or_else(|| "write a size such as 4096, 64K or 1.5MiB".into())
}

/// Reads a time above zero, such as `30`, `30s` or `5m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = quantity(text, |unit| match unit {
        "ms" => Some(0.001),
        "" | "s" | "sec" => Some(1.0),
        "m" | "min" => Some(60.0),
        "h" => Some(3600.0),
        _ => None,
    });
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or_else(|| "write a time such as 30, 30s or 5m".into())
}

/// A number that is not negative, times the value of the unit after it.
fn quantity(text: &str, unit_value: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let text = text.trim().to_lowercase();
    let amount = text.trim_end_matches(char::is_alphabetic);
    let value = amount.trim_end().replace('_', "").parse::<f64>().ok()? * unit_value(&text[amount.len()..])?;
    (value.is_finite() && value >= 0.0).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for text in ["512M", "512mb", " 512 MiB\r\n", "0.5G", ".5gib", "524288K", "536_870_912", "536870912B"]
        {
            assert_eq!(parse_size(text), Ok(512 << 20), "{text}");
        }
        for text in ["", "M", "-1", "1,5M", "1Q", "inf", "nan", "1e999", "4ib"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn printed_sizes_read_back() {
        for bytes in [1, 1000, 1536, 3 << 20, 1 << 40] {
            assert_eq!(parse_size(&size(bytes as f64)), Ok(bytes));
        }
    }

    #[test]
    fn durations_take_units() {
        assert_eq!(parse_duration("1.5 M"), Ok(Duration::from_secs(90)));
        assert!(parse_duration("0").is_err() && parse_duration("soon").is_err());
    }
}
