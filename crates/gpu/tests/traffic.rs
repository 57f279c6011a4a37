//! Selection between GPUs pushes, and keeps the links' traffic near the least. This counts it from the plans' steps.

use unisono_numeric::DType;
use unisono_plan::{
    Collective, LinkKind, Place, Plan, Policy, Protocol, Route, Selector, Shape, Signature, Topology,
};

fn call(collective: Collective, dtype: DType, count: u64) -> Signature {
    Signature::new(collective, count, dtype)
}

/// The most elements of 2 bytes that a GPU sends or receives, for each element of a part. Flags count as data.
fn busiest_link(plans: &[Plan], kind: LinkKind) -> f64 {
    let (mut sent, mut received) = (vec![0.0; plans.len() + 1], vec![0.0; plans.len() + 1]);
    let host = plans.len();
    let framing = match plans[0].variant.protocol {
        Protocol::LL => 2.0,
        Protocol::LL128 => 128.0 / 112.0,
        Protocol::Simple => 1.0,
    };
    for (rank, plan) in plans.iter().enumerate() {
        for step in plan.phases.iter().flat_map(|phase| &phase.steps) {
            for (index, operand) in step.sources.iter().chain(&step.destinations).enumerate() {
                let owner =
                    if kind == LinkKind::Host && operand.place == Place::Slot { host } else { operand.rank };
                let (from, to) = if index < step.sources.len() { (owner, rank) } else { (rank, owner) };
                let size = f64::from(u8::from(from != to)) * if operand.partial { 2.0 } else { 1.0 };
                sent[from] += size;
                received[to] += size;
            }
        }
    }
    sent[..host].iter().chain(&received[..host]).fold(0.0, |most: f64, &parts| most.max(parts)) * framing
        / plans[0].shares as f64
}

#[test]
fn every_long_call_moves_at_most_a_tenth_more_than_it_must() {
    for ranks in 2..=72 {
        let (topology, peers) = (Topology::one_machine(ranks), (ranks - 1) as f64);
        for kind in [LinkKind::Fast, LinkKind::Pcie, LinkKind::Host] {
            let mut selector =
                Selector::new(unisono_gpu::model(topology.clone(), kind, "tcp"), Policy::default(), 0);
            selector.set_peers_reachable(kind != LinkKind::Host);
            for &collective in Collective::ALL.iter().filter(|&&collective| collective != Collective::Barrier)
            {
                let shape = Shape { collective, ranks, root: 0 };
                let least = match collective {
                    Collective::AllReduce => 2.0 * peers / ranks as f64,
                    Collective::Broadcast | Collective::Reduce => 1.0,
                    _ => peers,
                };
                let mut variants = Vec::new();
                for bytes in [1u64 << 20, 3 << 19, 4 << 20, 32 << 20, 1 << 30] {
                    let count = bytes.div_ceil(2 * shape.most_parts() as u64);
                    let choice = selector.choose(&call(collective, DType::BF16, count)).unwrap();
                    variants.extend(
                        choice.direct.iter().chain([&choice.staged]).map(|chosen| chosen.plan.variant),
                    );
                }
                variants.sort_by_key(ToString::to_string);
                variants.dedup();
                for variant in variants {
                    let plans: Vec<_> =
                        (0..ranks).map(|rank| variant.plan(shape, &topology, rank).unwrap()).collect();
                    let ratio = busiest_link(&plans, kind) / least;
                    assert!((0.99..=1.1).contains(&ratio), "{variant} for {shape:?} over {kind:?}: {ratio}");
                }
            }
        }
    }
}

#[test]
fn calls_of_every_size_push_between_gpus() {
    for (kind, ranks) in [(LinkKind::Fast, 2), (LinkKind::Fast, 8), (LinkKind::Fast, 16), (LinkKind::Pcie, 4)]
    {
        let machine = unisono_gpu::model(Topology::one_machine(ranks), kind, "tcp");
        let mut selector = Selector::new(machine, Policy::default(), 0);
        selector.set_peers_reachable(true);
        for (&collective, shift) in
            Collective::ALL.iter().flat_map(|collective| (0..28).map(move |shift| (collective, shift)))
        {
            let choice = selector.choose(&call(collective, DType::F32, 1 << shift)).unwrap();
            assert_eq!(choice.staged.plan.variant.route, Route::Push, "{collective} over {kind:?}");
            if let Some(direct) = &choice.direct {
                assert_eq!(direct.plan.variant.route, Route::Write, "{collective} over {kind:?}");
                assert!(kind == LinkKind::Fast || !collective.reduces(), "{collective} loads over PCIe");
            }
        }
    }
}
