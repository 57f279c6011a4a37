//! The tuning file: which plans were measured to be the fastest, and on what.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use unisono_bootstrap::log;
use unisono_plan::{Collective, Rule, Variant};

use crate::{Error, Result, refuse};

const VERSION: u32 = 1;
const MOST_BYTES: u64 = 1 << 20;

/// How the ranks of a communicator share the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Threads of one process, on the host or sharing a GPU.
    Threads,
    /// Processes, on the host or time-slicing a GPU.
    Processes,
    /// Processes that share a GPU under the Multi-Process Service.
    Mps,
    /// A GPU for each rank.
    Separate,
}

impl Display for Placement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(["threads", "processes", "mps", "separate"][*self as usize])
    }
}

impl FromStr for Placement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all = [Self::Threads, Self::Processes, Self::Mps, Self::Separate];
        all.into_iter().find(|placement| placement.to_string().eq_ignore_ascii_case(text.trim())).ok_or_else(
            || {
                format!(
                    "{text:?} is no placement; choose from {}",
                    all.map(|known| known.to_string()).join(", ")
                )
            },
        )
    }
}

/// What a measurement holds for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The product name of rank 0's GPU or CPU.
    pub device: String,
    /// How many ranks there are.
    pub ranks: usize,
    /// How they share the machine.
    pub placement: Placement,
}

impl Identity {
    /// Where selection looks when `UNISONO_TUNING` is not set. `None` if the user has no home.
    pub fn default_path(&self) -> Option<PathBuf> {
        let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let base = absolute("XDG_CONFIG_HOME").or_else(|| Some(absolute("HOME")?.join(".config")))?;
        Some(base.join(format!(
            "unisono/tuning/{}-{}-{}.toml",
            self.device_key(),
            self.ranks,
            self.placement
        )))
    }

    /// The device's name without its letter case, spacing and punctuation.
    fn device_key(&self) -> String {
        let words =
            self.device.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
        words.collect::<Vec<_>>().join("-").to_lowercase()
    }
}

impl Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ranks ({}) on {:?}", self.ranks, self.placement, self.device)
    }
}

/// The contents of a tuning file.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// What was measured.
    pub identity: Identity,
    /// The winners. The first that fits a call decides.
    pub rules: Vec<Rule>,
}

/// Read first and alone, so that a newer file is not mistaken for a damaged one.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: u32,
    device: String,
    ranks: usize,
    #[serde(serialize_with = "write_name", deserialize_with = "read_name")]
    placement: Placement,
    #[serde(default)]
    rule: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    #[serde(serialize_with = "write_name", deserialize_with = "read_name")]
    collective: Collective,
    reachable: bool,
    /// TOML's integers cannot hold `u64::MAX`, so no limit is written as none.
    up_to_bytes: Option<u64>,
    #[serde(serialize_with = "write_name", deserialize_with = "read_name")]
    plan: Variant,
}

fn write_name<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn read_name<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(deserializer: D) -> Result<T, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
}

impl Tuning {
    /// Reads a file. An error names it and the cause.
    pub fn load(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        (File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)))
            .map_err(|cause| Error::system(&format!("reading the tuning file {path:?}"), cause))?;
        match Self::parse(&bytes) {
            Ok(tuning) => Ok(tuning),
            Err(problem) => {
                refuse!(
                    InvalidArgument,
                    "the tuning file {path:?} {problem}; run `unisono tune` again, or remove it"
                )
            }
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() as u64 > MOST_BYTES {
            return Err(format!("is larger than {MOST_BYTES} bytes"));
        }
        let text = str::from_utf8(bytes).map_err(|_| "is damaged: it is not UTF-8 text")?;
        let damaged = |cause: toml::de::Error| {
            let before = &bytes[..cause.span().map_or(0, |span| span.start.min(bytes.len()))];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            format!("is damaged at line {line}: {}", cause.message())
        };
        match toml::from_str::<Versioned>(text).map_err(damaged)?.version {
            VERSION => {}
            0 => return Err("is damaged: there is no version 0".to_owned()),
            newer => {
                return Err(format!("is from a newer unisono (version {newer}; this one reads {VERSION})"));
            }
        }
        let Document { device, ranks, placement, rule, .. } = toml::from_str(text).map_err(damaged)?;
        let rules = rule.into_iter().map(|Entry { collective, reachable, up_to_bytes, plan }| Rule {
            collective,
            reachable,
            up_to_bytes: up_to_bytes.unwrap_or(u64::MAX),
            variant: plan,
        });
        Ok(Self { identity: Identity { device, ranks, placement }, rules: rules.collect() })
    }

    /// Writes the file and its directory. An earlier file is replaced whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        let entries = self.rules.iter().map(|rule| Entry {
            collective: rule.collective,
            reachable: rule.reachable,
            up_to_bytes: Some(rule.up_to_bytes).filter(|&bytes| i64::try_from(bytes).is_ok()),
            plan: rule.variant,
        });
        let Identity { device, ranks, placement } = self.identity.clone();
        let document = Document { version: VERSION, device, ranks, placement, rule: entries.collect() };
        let write = || -> io::Result<()> {
            let path = std::path::absolute(path)?;
            let directory = path.parent().unwrap_or(&path);
            fs::create_dir_all(directory)?;
            let readable = fs::Permissions::from_mode(0o666);
            let mut file = tempfile::Builder::new().permissions(readable).tempfile_in(directory)?;
            file.write_all(toml::to_string(&document).map_err(io::Error::other)?.as_bytes())?;
            file.persist(&path)?;
            Ok(())
        };
        write().map_err(|cause| Error::system(&format!("writing the tuning file {path:?}"), cause))
    }
}

/// The rules for a communicator and the file that they came from, if there is one that applies.
///
/// One job makes communicators of many sizes, so a file for another size or placement is passed over.
pub(crate) fn find(setting: Option<&Path>, identity: &Identity) -> Result<Option<(PathBuf, Vec<Rule>)>> {
    let path = match setting {
        Some(path) if path.as_os_str().eq_ignore_ascii_case("off") => None,
        Some(path) => Some(path.to_owned()),
        None => identity.default_path().filter(|path| path.exists()),
    };
    let Some(path) = path else { return Ok(None) };
    let Tuning { identity: measured, rules } = Tuning::load(&path)?;
    if measured.device_key() != identity.device_key() {
        refuse!(
            InvalidUsage,
            "the tuning file {path:?} is for another machine: it has {:?} and this is {:?}; run `unisono tune` here",
            measured.device,
            identity.device
        );
    }
    if (measured.ranks, measured.placement) != (identity.ranks, identity.placement) {
        static WARNED: std::sync::Once = std::sync::Once::new();
        WARNED.call_once(|| {
            log::warn!("the tuning file {path:?} is for {measured}, so {identity} do not use it")
        });
        return Ok(None);
    }
    Ok(Some((path, rules)))
}

/// Equal for rules that select alike, however their files were laid out.
pub(crate) fn digest(rules: &[Rule]) -> String {
    blake3::hash(format!("{rules:?}").as_bytes()).to_hex()[..16].to_owned()
}
