//! How far apart two devices are.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What lies between two devices, nearest first. It prints as NCCL and `nvidia-smi topo` name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Distance {
    /// They are one device.
    Same,
    /// NVLink or xGMI.
    FastLink,
    /// One PCIe switch.
    Switch,
    /// Several PCIe switches.
    Switches,
    /// A CPU's host bridge.
    HostBridge,
    /// The link between NUMA nodes.
    System,
}

impl Distance {
    /// Reads a level as `NCCL_P2P_LEVEL` and `NCCL_NET_GDR_LEVEL` take it: a name, or one of the older numbers.
    pub fn of_level(text: &str) -> Option<Self> {
        Some(match text.trim().to_uppercase().as_str() {
            "LOC" => Self::Same,
            "NVL" | "NVB" | "C2C" | "XGMI" => Self::FastLink,
            "PIX" => Self::Switch,
            "PXB" | "P2C" | "PXN" => Self::Switches,
            "PHB" => Self::HostBridge,
            "SYS" => Self::System,
            other => {
                let numbered = [Self::Same, Self::Switch, Self::Switches, Self::HostBridge, Self::System];
                numbered[crate::site::leading_number(other)?.min(4) as usize]
            }
        })
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(["LOC", "NVL", "PIX", "PXB", "PHB", "SYS"][*self as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::Distance::{self, *};

    #[test]
    fn levels_are_read_as_nccl_reads_them() {
        let names = ["LOC", " nvl ", "NVB", "PIX", "P2C", "PHB", "Sys"].map(Distance::of_level);
        assert_eq!(names, [Same, FastLink, FastLink, Switch, Switches, HostBridge, System].map(Some));
        let numbers =
            ["0", "1", "2", "0x3", "4", "5 # all", "99999999999999999999999"].map(Distance::of_level);
        assert_eq!(numbers, [Same, Switch, Switches, HostBridge, System, System, System].map(Some));
        assert_eq!(["", "far", "-1", "NET"].map(Distance::of_level), [None; 4]);
    }
}
