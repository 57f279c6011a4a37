//! The link over a network plugin: the strict one, in each version and with each fault.

use std::process::Command;

use unisono_bootstrap::ErrorKind;
use unisono_net::link::LinkKind;
use unisono_net::open_link;
use unisono_testkit::{rerun, rerun_output, strict_plugin};

use crate::storm::{abort_in_a_storm, storm};
use crate::{conform, on_sessions};

fn reporting(command: &mut Command, version: u32) {
    strict_plugin(command.env("SIMULATED_PLUGIN_REPORT", "1"), version);
}

#[test]
fn it_obeys_the_strict_plugin_in_every_version() {
    for version in 8..=12 {
        let Some(output) = rerun_output(|command| reporting(command, version)) else {
            return drop(on_sessions("aba", LinkKind::Plugin, |session| storm(session, true)));
        };
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && said.contains(": 0 objects left"), "version {version}: {said}");
        let counts = said.split("objects left").last().unwrap().split_whitespace().flat_map(str::parse);
        assert_eq!(counts.filter(|&count: &u64| count > 500).count(), 2, "too little was tried: {said}");
    }
    conform(|command| strict_plugin(command.env(crate::link::KIND_VARIABLE, "plugin"), 12));
}

#[test]
fn an_abort_leaves_nothing_of_the_plugins() {
    let Some(output) = rerun_output(|command| reporting(command, 12)) else {
        return abort_in_a_storm(LinkKind::Plugin);
    };
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains(": 0 objects left"), "{said}");
}

#[test]
fn auto_finds_a_plugin_as_nccl_does_or_says_why_it_uses_the_next_link() {
    const PLUGIN: &str = "the network plugin Strict (on fast)";
    for (version, variables, link, warning) in [
        (12, "", PLUGIN, None),
        (8, "NCCL_NET=strict", PLUGIN, None),
        (9, "NCCL_NET_PLUGIN=lost,strict", PLUGIN, None),
        (10, "NCCL_NET_PLUGIN=libnccl-net-strict.so", PLUGIN, None),
        (12, "NCCL_NET_PLUGIN=None", "TCP", None),
        (12, "NCCL_NET=socket", "TCP", None),
        (12, "NCCL_NET=IB", "TCP", None),
        (12, "NCCL_NET=Other", "TCP", Some("NCCL_NET is \"Other\"")),
        (12, "NCCL_NET_PLUGIN=lost", "TCP", Some("plugin lost cannot be loaded (libnccl-net-lost.so")),
        (12, "NCCL_NET_PLUGIN=libm.so.6", "TCP", Some("libm.so.6 has no interface")),
        (7, "", "TCP", Some("libnccl-net.so has version 7 of the interface, which is too old")),
        (
            11,
            "SIMULATED_PLUGIN_FAULT=init",
            "TCP",
            Some("Strict failed (system error: its driver is not loaded, 1 times out of 1.0)"),
        ),
        (12, "SIMULATED_PLUGIN_FAULT=devices", "TCP", Some("Strict has no device")),
        (8, "SIMULATED_PLUGIN_FAULT=offload", "TCP", Some("Strict has no device that works without")),
        (12, "SIMULATED_PLUGIN_FAULT=loss", "TCP", Some("did not come through the network plugin Strict")),
        (8, "SIMULATED_PLUGIN_FAULT=connections", "TCP", Some("Strict allows only 1 connections")),
    ] {
        let Some(output) =
            rerun_output(|command| strict_plugin(command.envs(variables.split_once('=')), version))
        else {
            let names =
                on_sessions("ab", LinkKind::Auto, |session| open_link(&session, "any").unwrap().name());
            return eprintln!("they use {}", names.join(" and "));
        };
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains(&format!("they use {link} and {link}\n")), "{variables}: {said}");
        assert!(warning.map_or(!said.contains("WARN"), |words| said.contains(words)), "{variables}: {said}");
    }
}

#[test]
fn a_plugin_that_is_demanded_and_missing_is_an_error() {
    if rerun(|command| _ = command.env("NCCL_NET_PLUGIN", "lost")) {
        for error in on_sessions("ab", LinkKind::Plugin, |session| open_link(&session, "none").err().unwrap())
        {
            assert!(
                ["UNISONO_LINK", "libnccl-net-lost.so"].iter().all(|words| error.to_string().contains(words)),
                "{error}"
            );
        }
    }
}

#[test]
fn a_plugin_that_fails_in_mid_call_is_named() {
    if rerun(|command| strict_plugin(command.env("SIMULATED_PLUGIN_FAULT", "isend"), 12)) {
        on_sessions("ab", LinkKind::Plugin, |session| {
            let mut link = open_link(&session, "doomed").unwrap();
            (0..300).for_each(|_| link.send(1 - session.rank(), b"hello").unwrap());
            crate::common::eventually(|| {
                link.poll(None, &mut |_| {}).is_err() || session.abort_flag().is_raised()
            });
            let error = session.abort_flag().check().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Remote);
            assert!(
                error
                    .to_string()
                    .contains("isend of the network plugin Strict failed (system error: its card"),
                "{error}"
            );
        });
    }
}
