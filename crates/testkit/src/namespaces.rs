//! A cluster made of network namespaces: machines whose cables lead to a switch, and to nothing else.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::setup::run;

/// A network namespace with its loopback interface up. It lasts until it is dropped and its processes have ended.
pub struct Namespace {
    holder: Child,
}

/// A namespace with a bridge, which is 10.0.0.1/8 and fd00::1/64.
pub struct Switch {
    /// For commands that run beside the bridge.
    pub namespace: Namespace,
    ports: AtomicU32,
}

/// A cable between the switch and a machine.
#[derive(Clone, Copy)]
pub struct Cable {
    /// Counts from 2, and differs from every other cable's.
    pub number: u32,
}

impl Namespace {
    /// `None`, and the test is skipped, where this user may not make one.
    pub fn new() -> Option<Self> {
        crate::debian(&["iproute2"]).then_some(())?;
        Self::make().or_else(|| {
            crate::skip("making network namespaces takes root");
            None
        })
    }

    fn make() -> Option<Self> {
        let mut command = Command::new("unshare");
        command.args(["--net", "cat"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut namespace = Self { holder: command.spawn().ok()? };
        // The echo shows that the holder is inside.
        namespace.holder.stdin.as_ref()?.write_all(b"?").ok()?;
        namespace.holder.stdout.take()?.read_exact(&mut [0]).ok()?;
        namespace
            .command("ip")
            .args(["link", "set", "lo", "up"])
            .status()
            .ok()?
            .success()
            .then_some(namespace)
    }

    /// The file that stands for it.
    pub fn path(&self) -> String {
        format!("/proc/{}/ns/net", self.holder.id())
    }

    /// A command that runs inside, as the very process that is spawned.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.path())).arg(program);
        command
    }

    /// Runs `ip` inside.
    pub fn ip(&self, arguments: &str) {
        run(self.command("ip").args(arguments.split(' ')));
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.holder.kill().and_then(|()| self.holder.wait());
    }
}

impl Switch {
    /// `None`, and the test is skipped, where namespaces cannot be made.
    pub fn new() -> Option<Self> {
        let namespace = Namespace::new()?;
        let steps = [
            // Left alone it takes its ports' lowest address, and machines lose it whenever that changes.
            "link add name switch address 02:00:00:00:00:01 up type bridge",
            "addr add 10.0.0.1/8 dev switch",
            "addr add fd00::1/64 dev switch nodad",
        ];
        steps.iter().for_each(|step| namespace.ip(step));
        Some(Self { namespace, ports: 2.into() })
    }

    /// Gives `machine` an `interface` on the switch, without an address.
    pub fn plug(&self, machine: &Namespace, interface: &str) -> Cable {
        let (number, holder) = (self.ports.fetch_add(1, Ordering::Relaxed), machine.holder.id());
        self.namespace.ip(&format!(
            "link add name port{number} up master switch type veth peer name {interface} netns {holder}"
        ));
        machine.ip(&format!("link set dev {interface} up"));
        Cable { number }
    }

    /// A machine that has `eth0` on the switch, with an IPv6 address or else an IPv4 one.
    pub fn machine(&self, is_ipv6: bool) -> (Namespace, Cable) {
        let machine = Namespace::new().expect("the switch is a namespace too");
        let cable = self.plug(&machine, "eth0");
        machine.ip(&format!("addr add dev eth0 {}", cable.address(is_ipv6)));
        (machine, cable)
    }

    /// From now on the cable loses every packet, though both ends stay up.
    pub fn cut(&self, cable: Cable) {
        self.namespace.ip(&format!("link set dev port{} nomaster", cable.number));
    }

    /// Undoes a [cut](Self::cut).
    pub fn mend(&self, cable: Cable) {
        self.namespace.ip(&format!("link set dev port{} master switch", cable.number));
    }
}

impl Cable {
    fn address(self, is_ipv6: bool) -> String {
        let [_, high, middle, low] = self.number.to_be_bytes();
        if is_ipv6 {
            format!("fd00::{high:x}:{middle:x}{low:02x}/64 nodad")
        } else {
            format!("10.{high}.{middle}.{low}/8")
        }
    }
}
