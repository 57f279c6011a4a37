//! The link over libfabric: on the strict double, and on the real library's tcp provider.

use std::process::Command;

use unisono_bootstrap::ErrorKind;
use unisono_net::link::{LinkKind, Memory};
use unisono_net::open_link;
use unisono_testkit::{FabricDouble, debian, rerun, rerun_output};

use crate::common::assert_error;
use crate::link::KIND_VARIABLE;
use crate::storm::{abort_in_a_storm, storm};
use crate::{descriptors, on_sessions};

fn storm_on_fabric(is_simulated: bool) {
    on_sessions("aba", LinkKind::Fabric, |session| storm(session, is_simulated));
}

/// A write outside a region is the provider's to refuse.
fn conform(prepare: impl FnOnce(&mut Command)) {
    crate::conform(|command| prepare(command.args(["--skip", "outside"]).env(KIND_VARIABLE, "fabric")));
}

#[test]
fn it_obeys_the_strict_double() {
    let Some(double) = FabricDouble::build() else { return };
    for provider in ["verbs", "cxi"] {
        let Some(output) = rerun_output(|command| double.apply(command, provider, "")) else {
            return storm_on_fabric(true);
        };
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{provider}: {said}");
        let counts = said.split("libfabric double:").last().unwrap().split_whitespace().flat_map(str::parse);
        assert_eq!(counts.filter(|&count: &u64| count > 500).count(), 2, "too little was tried: {said}");
        conform(|command| double.apply(command, provider, ""));
    }
}

#[test]
fn planted_faults_are_caught() {
    let Some(double) = FabricDouble::build() else { return };
    for (provider, plant, words) in [
        ("verbs", "FI_MR_LOCAL", "needs its descriptor"),
        ("verbs", "FI_MR_VIRT_ADDR", "misses its region"),
        ("verbs", "max_msg_size", "broken rule: max_msg_size"),
        ("verbs", "early", "wrong data"),
        ("cxi", "FI_MR_ENDPOINT", "is not enabled"),
        ("cxi", "FI_MR_HMEM", "needs its descriptor"),
        ("cxi", "mr_key_size", "a key must fit"),
    ] {
        let Some(output) = rerun_output(|command| double.apply(command, provider, plant)) else {
            return storm_on_fabric(true);
        };
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(words), "{plant}: {said}");
    }
}

#[test]
fn it_runs_on_the_real_library() {
    let tcp = |command: &mut Command| _ = command.env("FI_PROVIDER", "tcp").env("FI_TCP_IFACE", "lo");
    if !debian(&["libfabric1"]) {
    } else if rerun(tcp) {
        storm_on_fabric(false);
    } else {
        conform(tcp);
    }
}

#[test]
fn a_fabric_that_is_asked_for_and_missing_is_an_error() {
    if rerun(|command| _ = command.env("FI_PROVIDER", "none-such")) {
        for error in
            on_sessions("aba", LinkKind::Fabric, |session| open_link(&session, "none").err().unwrap())
        {
            assert_error(&error, error.kind(), error.rank(), &["UNISONO_LINK", "libfabric"]);
            assert!(matches!(error.kind(), ErrorKind::System | ErrorKind::Remote));
        }
    }
}

#[test]
fn ranks_agree_on_a_protocol_and_keep_to_the_cards_and_the_memory_that_they_may_use() {
    let Some(double) = FabricDouble::build() else { return };
    for (provider, plant, variable, expected) in [
        ("efa", "", "", "true libfabric (efa"),
        ("verbs", "cuda", "", "false libfabric"),
        ("verbs", "", "NCCL_IB_HCA=card1:1", "true libfabric (verbs;ofi_rxm on card1)"),
        ("verbs", "", "NCCL_IB_HCA=^=card1", "true libfabric (verbs;ofi_rxm on card0)"),
        ("verbs", "", "NCCL_IB_DISABLE=1", "no suitable provider"),
        ("efa", "", "NCCL_IB_DISABLE=1", "true libfabric (efa"),
    ] {
        let Some(output) =
            rerun_output(|command| double.apply(command.envs(variable.split_once('=')), provider, plant))
        else {
            return drop(on_sessions("aab", LinkKind::Fabric, |session| match open_link(&session, "any") {
                Ok(link) => eprintln!("{} {}", link.serves(Memory::Cuda(0)), link.name()),
                Err(error) => eprintln!("{error}"),
            }));
        };
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && said.matches(expected).count() == 3,
            "{provider} {variable}: {said}"
        );
    }
}

#[test]
fn an_abort_closes_the_endpoint() {
    let Some(double) = FabricDouble::build().filter(|_| debian(&["libfabric1"])) else { return };
    let real =
        |command: &mut Command| _ = command.env("FI_PROVIDER", "tcp;ofi_rxm").env("FI_TCP_IFACE", "lo");
    for prepare in [&real as &dyn Fn(&mut Command), &|command| double.apply(command, "verbs", "")] {
        let Some(output) = rerun_output(prepare) else {
            abort_in_a_storm(LinkKind::Fabric);
            let before = descriptors();
            abort_in_a_storm(LinkKind::Fabric);
            return crate::common::eventually(|| descriptors() <= before);
        };
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !said.contains("left open"), "{said}");
    }
}
