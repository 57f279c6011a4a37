//! Machines for the simulated cards to sit in, with their NVML and their sysfs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::setup::{once, prepend};
use crate::simulator::{built, machine_libraries};

/// A kind of server. All but the last have Intel's CPUs, and the first half of the cards on one socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    /// Eight cards on NVSwitch, or in one xGMI hive.
    Nvswitch,
    /// Four cards without NVLink: two under a PCIe 4 switch on each of two sockets.
    Pcie,
    /// Two trays of an NVL72, with four cards each. A job pretends that they are two machines.
    Nvl72,
    /// The four cards of `Pcie`, on AMD's CPUs.
    Epyc,
}

impl Machine {
    pub(crate) fn cards(self) -> usize {
        if matches!(self, Self::Pcie | Self::Epyc) { 4 } else { 8 }
    }

    pub(crate) fn apply(self, command: &mut Command, has_nvml: bool, has_sysfs: bool) {
        let kind = if self == Self::Epyc { Self::Pcie } else { self };
        command.env("SIMULATED_MACHINE", format!("{kind:?}").to_lowercase());
        let [nvml, sysfs] = machine_libraries();
        if has_nvml {
            prepend(command, "LD_LIBRARY_PATH", nvml.parent().expect("it is in a directory"));
        }
        if has_sysfs {
            prepend(command, "LD_PRELOAD", &sysfs);
            command.env("SIMULATED_SYSFS", self.sysfs());
        }
    }

    /// A directory with a link to each card, as `/sys/bus/pci/devices` has.
    fn sysfs(self) -> PathBuf {
        let root = built().join(format!("sysfs-{self:?}"));
        let write = |directory: &Path, name: &str, text: &str| {
            let file = directory.join(name);
            fs::create_dir_all(file.parent().expect("it is in a directory")).expect("target/ is writable");
            fs::write(file, format!("{text}\n")).expect("target/ is writable");
        };
        once(&root, include_str!("machine.rs"), || {
            let gpus = (0..self.cards()).map(|card| (card, 0xa0 + card));
            // The network cards sit beside the first GPU and the last.
            for (card, bus) in gpus.chain([(0, 0xb0), (self.cards() - 1, 0xb1), (0, 0xb2)]) {
                let (socket, switch) = (2 * card / self.cards(), card / 2);
                let port = root.join(format!("pcif0f0:0{socket}/f0f0:0{socket}:0{switch}.0"));
                let address = format!("f0f0:{bus:x}:00.0");
                let device =
                    port.join(format!("f0f0:1{switch}:00.0/f0f0:2{switch}:{:02x}.0/{address}", bus % 32));
                write(&port, "vendor", if self == Self::Epyc { "0x1022" } else { "0x8086" });
                write(&device, "numa_node", &socket.to_string());
                write(&device, "local_cpulist", "0-1023");
                write(&device, "max_link_speed", "16.0 GT/s PCIe");
                write(&device, "max_link_width", "16");
                if self == Self::Nvswitch {
                    write(&device, "xgmi_hive_info/xgmi_hive_id", "4242");
                }
                let _ = fs::remove_file(root.join(&address));
                std::os::unix::fs::symlink(device, root.join(address)).expect("target/ is writable");
            }
        });
        root
    }
}
