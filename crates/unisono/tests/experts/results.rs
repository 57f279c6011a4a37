//! The results agree with the reference, however the experts are spread.

use unisono::ErrorKind::InvalidUsage;
use unisono::experts::trial::{Case, Router, Trial, cases};
use unisono::experts::{Experts, Grouping, Scaling, Shape};
use unisono::{Device, bf16};
use unisono_testkit::Double;

use crate::{Meeting, assert_fails, on_gpus, on_host, on_ranks};

/// Ranks that share a context may allocate and free only while none of them waits in a kernel.
fn in_step<T>(meeting: &Meeting, work: impl FnOnce() -> T) -> T {
    meeting.wait();
    let outcome = work();
    meeting.wait();
    outcome
}

fn all_cases(machines: &str, device: fn(usize) -> Device, is_quick: bool) {
    let meeting = Meeting::new(machines.len());
    let wrong = on_ranks(machines, device, |communicator, stream| {
        let mut wrong = Vec::new();
        for layer in cases(machines.len(), 7, is_quick) {
            let experts = Experts::new(&communicator, layer[0].shape).unwrap();
            for (index, case) in layer.into_iter().enumerate() {
                let mut trial = Trial::new(&communicator, &experts, case).unwrap();
                let is_captured = stream.device() != Device::Host && index % 2 == 1;
                let graph = is_captured.then(|| stream.capture(|| trial.run(&stream)).unwrap());
                let outcome = in_step(&meeting, || {
                    match &graph {
                        Some(graph) => graph.launch(&stream).and_then(|()| graph.launch(&stream)),
                        None => trial.run(&stream),
                    }
                    .and_then(|()| stream.synchronize())
                });
                outcome.unwrap();
                wrong.extend(trial.check().unwrap());
            }
        }
        wrong
    });
    assert!(wrong.iter().all(Vec::is_empty), "{}", wrong.concat().join("\n"));
}

/// The same 12 tokens and 8 experts on so many ranks.
fn combined(machines: &str, device: fn(usize) -> Device) -> Vec<u16> {
    let shape = Shape {
        experts: 8,
        top_k: 5,
        hidden: 256,
        most_tokens: 12 / machines.len(),
        grouping: Grouping::ByExpert,
    };
    let case = Case { shape, scaling: None, router: Router::Even, is_split: false, seed: 3 };
    let meeting = Meeting::new(machines.len());
    let outputs = on_ranks(machines, device, |communicator, stream| {
        let experts = Experts::new(&communicator, shape).unwrap();
        let mut trial = Trial::new(&communicator, &experts, case).unwrap();
        in_step(&meeting, || trial.run(&stream).and_then(|()| stream.synchronize())).unwrap();
        trial.results().1.to_vec().unwrap()
    });
    outputs.concat().into_iter().map(bf16::to_bits).collect()
}

/// Two batches take turns, so that each call is sent while the other batch's is still to be received.
fn two_calls_in_flight(machines: &str, device: fn(usize) -> Device) {
    let shape = Shape { experts: 6, top_k: 2, hidden: 128, most_tokens: 5, grouping: Grouping::ByExpert };
    let case = |seed, scaling| Case { shape, scaling, router: Router::Even, is_split: true, seed };
    let meeting = Meeting::new(machines.len());
    on_ranks(machines, device, |communicator, stream| {
        let experts = Experts::new(&communicator, shape).unwrap();
        let [mut first, mut second, mut third] =
            [case(1, None), case(2, Some(Scaling::Exact)), case(3, None)]
                .map(|case| Trial::new(&communicator, &experts, case).unwrap());
        let mut take_turns = || {
            for _ in 0..2 {
                let (earlier, later) =
                    (first.prepare_dispatch()?.send(&stream)?, second.prepare_dispatch()?.send(&stream)?);
                assert_fails(third.prepare_dispatch()?.run(&stream), InvalidUsage, &["not received"]);
                earlier.receive(&stream)?;
                let last = first.prepare_combine()?.send(&stream)?;
                later.receive(&stream)?;
                second.prepare_combine()?.run(&stream)?;
                last.receive(&stream)?;
            }
            stream.synchronize()
        };
        in_step(&meeting, &mut take_turns).unwrap();
        assert_eq!([first.check().unwrap(), second.check().unwrap()].concat(), [""; 0]);
    });
}

#[test]
fn on_the_host() {
    all_cases("aa", on_host, false);
    for machines in ["a", "aaaaa", "aab"] {
        all_cases(machines, on_host, true);
    }
    two_calls_in_flight("aaa", on_host);
    two_calls_in_flight("ab", on_host);
}

#[test]
fn on_simulated_gpus() {
    if Double::new().rerun() {
        all_cases("aaa", on_gpus, true);
        two_calls_in_flight("aa", on_gpus);
    }
}

#[test]
fn on_simulated_gpus_of_two_machines() {
    if Double::new().rerun() {
        all_cases("ab", on_gpus, true);
    }
}

#[test]
fn on_simulated_amd_gpus() {
    if Double::hip("gfx942").rerun() {
        all_cases("aa", on_gpus, true);
    }
}

#[test]
fn the_bits_depend_on_neither_the_ranks_nor_the_device() {
    if Double::new().rerun() {
        let alone = combined("a", on_host);
        assert!(alone.len() == 12 * 256 && alone.iter().any(|&bits| bits != 0));
        for machines in ["aa", "aabb"] {
            assert!(
                combined(machines, on_host) == alone && combined(machines, on_gpus) == alone,
                "{machines}"
            );
        }
    }
}
