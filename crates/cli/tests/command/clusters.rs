//! Jobs on several machines: pretended ones, and network namespaces around a switch.

use std::process::{Command, Stdio};

use unisono_testkit::{Namespace, Switch};

use crate::{EXECUTABLE, ends_with, fails, succeeds, unisono};

/// Runs the command once for each of `ranks`, on the machine that it names, after the shell's `assignments`.
fn on_machines(switch: &Switch, ranks: &[&Namespace], assignments: &str, arguments: &str) -> Command {
    let script = format!("shift $UNISONO_RANK; {assignments} exec nsenter --net=$1 \"$0\" {arguments}");
    let mut command = switch.namespace.command(EXECUTABLE);
    command.args(["run", "-n", &ranks.len().to_string(), "sh", "-c", &script, EXECUTABLE]);
    command.args(ranks.iter().map(|machine| machine.path()));
    command.envs(unisono("").get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

/// The verifier compares every bit with that of the canonical order, as it does on one machine.
fn verify_in_namespaces(link: &str, environment: &[(&str, &str)], name: &str) {
    let Some(switch) = Switch::new() else { return };
    for (layout, is_ipv6) in [(&[0, 1, 0][..], false), (&[1, 0, 2, 2], true), (&[0, 1, 1, 2, 3], false)] {
        let count = layout.iter().max().unwrap() + 1;
        let machines: Vec<_> = (0..count).map(|_| switch.machine(is_ipv6).0).collect();
        let ranks: Vec<_> = layout.iter().map(|&machine| &machines[machine]).collect();
        let run = |arguments| {
            let mut command = on_machines(&switch, &ranks, "", arguments);
            command.env("UNISONO_SECRET", if is_ipv6 { "sesame" } else { "" });
            succeeds(command.env("UNISONO_LINK", link).envs(environment.iter().copied()))
        };
        let printed = run("verify --quick");
        assert!(
            ["Passed", name, &format!("its {count} machines")].iter().all(|words| printed.contains(words)),
            "{printed}"
        );
        // These are checked too, and long enough to take several streams.
        run("bench -b 2M -e 2M -i 1 -w 1");
    }
}

#[test]
fn verify_passes_in_namespaces_over_tcp() {
    verify_in_namespaces("tcp", &[], "TCP");
}

#[test]
fn verify_passes_in_namespaces_over_libfabric() {
    if unisono_testkit::debian(&["libfabric1"]) {
        verify_in_namespaces("fabric", &[("FI_PROVIDER", "tcp")], "libfabric (tcp");
    }
}

#[test]
fn verify_passes_over_a_network_plugin() {
    let mut command = unisono("verify --quick --device host --hosts 2,1,1");
    unisono_testkit::strict_plugin(&mut command, 12);
    let printed = succeeds(&mut command);
    assert!(printed.contains("Passed") && printed.contains("network plugin Strict"), "{printed}");
}

#[test]
fn the_reachable_interface_is_found_unless_it_is_ruled_out() {
    let Some(switch) = Switch::new() else { return };
    let machines = [1, 2].map(|number| {
        let machine = Namespace::new().unwrap();
        switch.cut(switch.plug(&machine, "dead0"));
        switch.plug(&machine, "eth0");
        machine.ip(&format!("addr add dev dead0 172.16.0.{number}/24"));
        machine.ip(&format!("addr add dev eth0 10.1.0.{number}/8"));
        machine
    });
    let bench =
        |assignments| on_machines(&switch, &machines.each_ref(), assignments, "bench -b 1K -e 1K -i 1");
    succeeds(&mut bench(""));
    fails(1, &mut bench("NCCL_SOCKET_IFNAME=^eth"), &["cannot reach rank ", "tried 172.16.0."]);
}

/// As under a Kubernetes operator, which says where rank 0 is and not how many ranks a machine has.
#[test]
fn ranks_meet_at_master_addr_or_all_say_why_not() {
    let Some(switch) = Switch::new() else { return };
    let machines = [1, 2].map(|number| {
        let machine = Namespace::new().unwrap();
        switch.plug(&machine, "eth0");
        machine.ip(&format!("addr add dev eth0 10.1.0.{number}/8"));
        machine
    });
    for (secret, interface, complaint) in [
        ("sesame", "eth0", None),
        ("", "eth0", Some("without UNISONO_SECRET")),
        ("sesame", "eht0", Some("choose from eth0, lo")),
    ] {
        let ranks = [0, 1].map(|rank| {
            let mut command = machines[rank].command(EXECUTABLE);
            command.args("bench --device host -b 1K -e 1K -i 1".split(' ')).env("UNISONO_TIMEOUT", "2m");
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2");
            command.env("MASTER_ADDR", "10.1.0.1").env("MASTER_PORT", "23456");
            command.env("UNISONO_SECRET", secret).env("NCCL_SOCKET_IFNAME", interface);
            command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
        });
        for end in ranks.map(|rank| rank.wait_with_output().unwrap()) {
            let said = String::from_utf8_lossy(&end.stderr);
            assert_eq!(end.status.success(), complaint.is_none(), "{said}");
            assert!(said.contains(complaint.unwrap_or_default()), "{said}");
        }
    }
}

#[test]
fn a_job_listens_only_where_it_may_and_until_it_has_joined() {
    let Some(switch) = Switch::new() else { return };
    let machine = Namespace::new().unwrap();
    for (interface, address) in [("eth0", "10.1.0.1/8"), ("wan0", "172.16.0.1/24")] {
        switch.plug(&machine, interface);
        machine.ip(&format!("addr add dev {interface} {address}"));
    }
    let script = "addresses() { ss -Hltn | awk '{ sub(/:[0-9]+$/, \"\", $4); print $4 }' | sort | xargs; }
        [ $UNISONO_RANK = 0 ] && addresses
        \"$0\" bench --device host -b 1K -e 1K -i 1 >&2 || exit
        for _ in $(seq 600); do [ -z \"$(addresses)\" ] && exit; sleep 0.1; done; exit 1";
    let mut command = machine.command(EXECUTABLE);
    command.args(["run", "-n", "2", "sh", "-c", script, EXECUTABLE]).env("NCCL_SOCKET_IFNAME", "eth");
    assert_eq!(succeeds(&mut command).trim(), "10.1.0.1 127.0.0.1");
    let (out, _) = ends_with(1, unisono("doctor").env("NCCL_SOCKET_IFNAME", "=no such"));
    assert!(out.contains("PROBLEM: NCCL_SOCKET_IFNAME") && out.contains("correct, in"), "{out}");
}

#[test]
fn one_machine_needs_no_network() {
    let Some(machine) = Namespace::new() else { return };
    machine.ip("link set lo down");
    let script = "[ $UNISONO_RANK = 1 ] && sleep 0.3; exec \"$0\" bench --device host -b 1K -e 1K -i 1";
    succeeds(machine.command(EXECUTABLE).args(["run", "-n", "2", "sh", "-c", script, EXECUTABLE]));
}

#[test]
fn a_layout_can_be_pretended() {
    let printed =
        succeeds(unisono("verify --quick --placement threads --only all-gather --hosts").arg("2, 2X1"));
    assert!(printed.contains("4 ranks") && printed.contains("its 3 machines"), "{printed}");
    assert!(succeeds(&mut unisono("doctor --hosts 1,1")).contains("its 2 machines"));
    for (layout, places) in
        [("2,1", "0host-0 1host-0 2host-1"), ("2 -n 3", "0host-0 1host-0 2host-1"), ("2", "0host-0 1host-1")]
    {
        let mut command = unisono(&format!("run --hosts {layout} sh -c"));
        let printed = succeeds(command.arg("echo $UNISONO_RANK$UNISONO_HOST_ID"));
        let mut lines: Vec<_> = printed.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines.join(" "), places);
    }
    assert!(succeeds(&mut unisono("bench -e 8 --hosts 1 -n 3")).contains("3 ranks"));
    for (arguments, cause) in [
        ("bench --hosts 2,0", "such as 2,1,3"),
        ("verify --hosts 8193x2", "from 1 to 16384"),
        ("run -n 2 --hosts 2,1 true", "3 ranks"),
        ("tune --hosts 1,1", "one machine"),
    ] {
        fails(2, &mut unisono(arguments), &[cause]);
    }
}

#[test]
fn collnet_reduces_in_software() {
    let printed = succeeds(&mut unisono("verify --quick --device host --only collnet --hosts 2,3,2"));
    assert!(printed.contains("all-reduce") && printed.contains("Passed"), "{printed}");
}
