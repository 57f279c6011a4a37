//! The setting that chooses the link between machines, on which all ranks must agree.

use std::fmt;
use std::str::FromStr;

/// Which link carries data between machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    /// A plugin or else a fabric, where every rank has one, and otherwise TCP.
    #[default]
    Auto,
    /// The kernel's sockets.
    Tcp,
    /// libfabric.
    Fabric,
    /// One of NCCL's network plugins.
    Plugin,
}

impl LinkKind {
    const NAMES: [(Self, &str); 4] =
        [(Self::Auto, "auto"), (Self::Tcp, "tcp"), (Self::Fabric, "fabric"), (Self::Plugin, "plugin")];
}

impl fmt::Display for LinkKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for LinkKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        found
            .map(|&(kind, _)| kind)
            .ok_or_else(|| format!("{text:?} is no link; choose from auto, tcp, fabric, plugin"))
    }
}
