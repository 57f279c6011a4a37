//! Picks a call's plan, with the same answer on every rank, and remembers it.

use std::{collections::HashMap, sync::Arc};

use unisono_numeric::Op;

use crate::{
    Algorithm, Collective, Geometry, Machine, Plan, Protocol, Route, Shape, Signature, Variant, cost::Load,
};

/// How much slower than the best a hinted algorithm may be, and still be chosen.
const HINT_TOLERANCE: f64 = 1.25;
const CACHE_ENTRIES: usize = 256;

/// What the user has said about selection. It must be the same on every rank.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Whether float reductions may leave the canonical order.
    pub any_order: bool,
    /// Used for every collective that it serves, in whatever order it reduces.
    pub algorithm: Option<&'static Algorithm>,
    /// Used for every collective that it serves.
    pub protocol: Option<Protocol>,
    /// Preferences that never fail a call or change its bits.
    pub hints: Vec<Hint>,
    /// Measured winners. The first that fits a call decides.
    pub rules: Vec<Rule>,
}

/// The algorithms and protocols that the user would like for one collective.
#[derive(Clone, Debug)]
pub struct Hint {
    /// The collective that it is about.
    pub collective: Collective,
    /// Chosen if they are nearly the best.
    pub algorithms: Vec<&'static Algorithm>,
    /// Others are used only if none of these can serve.
    pub protocols: Vec<Protocol>,
}

/// The variant that was measured to be the fastest up to some size.
#[derive(Clone, Debug)]
pub struct Rule {
    /// The collective that it is about.
    pub collective: Collective,
    /// Whether it is about buffers that peers can use in place.
    pub reachable: bool,
    /// The largest part that it is about.
    pub up_to_bytes: u64,
    /// The winner.
    pub variant: Variant,
}

/// This rank's plan, with the sizes to run it with.
#[derive(Clone, Debug)]
pub struct Chosen {
    /// The steps.
    pub plan: Arc<Plan>,
    /// The sizes.
    pub geometry: Geometry,
}

/// How a call will run.
///
/// A rank cannot know whether its peers' buffers are within reach. So where a direct plan would be the
/// faster one, every rank holds both, says at the start whether its own buffers are, and all of them
/// take the direct plan only if all said yes. Both use the same channels.
#[derive(Clone, Debug)]
pub struct Choice {
    /// Works on any buffers.
    pub staged: Chosen,
    /// Works on peers' buffers in place.
    pub direct: Option<Chosen>,
    /// Whether the direct plan [fetches](Machine::fetched_bytes), so that any buffers will do.
    pub fetches: bool,
}

impl Choice {
    /// The direct plan, unless the call is in place and the plan does not allow that.
    #[inline]
    pub fn direct_for(&self, in_place: bool) -> Option<&Chosen> {
        self.direct.as_ref().filter(|direct| direct.plan.allows_in_place || !in_place)
    }
}

/// One rank's selection, with its caches.
pub struct Selector {
    machine: Machine,
    policy: Policy,
    rank: usize,
    peers_reachable: bool,
    loads: HashMap<Collective, Vec<Load>>,
    plans: HashMap<(Variant, Shape), Arc<Plan>>,
    choices: Vec<Option<(Signature, Choice)>>,
}

impl Selector {
    /// Selection for `rank`, at first among staged plans alone.
    pub fn new(machine: Machine, policy: Policy, rank: usize) -> Self {
        let (loads, plans) = Default::default();
        Self {
            machine,
            policy,
            rank,
            peers_reachable: false,
            loads,
            plans,
            choices: vec![None; CACHE_ENTRIES],
        }
    }

    /// Says whether any buffers can be used in place by peers. All ranks say so between the same calls.
    pub fn set_peers_reachable(&mut self, reachable: bool) {
        if std::mem::replace(&mut self.peers_reachable, reachable) != reachable {
            self.choices.fill(None);
        }
    }

    /// The variants that can run the collective here, whatever the policy.
    pub fn variants(&mut self, collective: Collective) -> Vec<Variant> {
        self.prepare(collective);
        self.loads[&collective].iter().map(Load::variant).collect()
    }

    /// `None` if the signature names a variant that cannot run here. A repeated call allocates nothing.
    #[inline]
    pub fn choose(&mut self, signature: &Signature) -> Option<&Choice> {
        let [count, kinds] = signature.to_words();
        let hash = (count ^ kinds.rotate_left(24)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let entry = (hash >> 32) as usize % CACHE_ENTRIES;
        if self.choices[entry].as_ref().is_none_or(|(cached, _)| cached != signature) {
            self.choices[entry] = Some((*signature, self.select(signature)?));
        }
        self.choices[entry].as_ref().map(|(_, choice)| choice)
    }

    /// The microseconds that the cost model expects the call's staged plan to take.
    pub fn predict(&mut self, signature: &Signature) -> Option<f64> {
        let variant = self.choose(signature)?.staged.plan.variant;
        let (collective, dtype) = (signature.collective, signature.dtype);
        let load = self.loads[&collective].iter().find(|load| load.variant() == variant)?;
        let shape = Shape { collective, ranks: self.machine.topology.ranks(), root: 0 };
        let widening = (dtype.accumulator_size() / dtype.size()) as u64;
        Some(load.predict(&self.machine, shape, signature.bytes(), widening, None).1)
    }

    fn prepare(&mut self, collective: Collective) {
        let machine = &self.machine;
        self.loads.entry(collective).or_insert_with(|| {
            let shape = Shape { collective, ranks: machine.topology.ranks(), root: 0 };
            Variant::all()
                .filter(|v| machine.routes.contains(&v.route) && machine.areas[v.protocol as usize].is_some())
                .filter(|v| machine.polls_peers || v.route != Route::Pull || v.protocol == Protocol::Simple)
                .filter_map(|variant| Load::new(variant, shape, machine))
                .collect()
        });
    }

    #[cold]
    fn select(&mut self, signature: &Signature) -> Option<Choice> {
        self.prepare(signature.collective);
        let may_be_direct = self.peers_reachable || self.machine.topology.ranks() == 1;
        let may_fetch = !may_be_direct && self.may_fetch(signature);
        let first = self.best(signature, may_be_direct, may_fetch, signature.variant, None)?;
        if !first.0.route.is_direct() {
            // What is best among all plans is also best among the staged ones.
            return Some(Choice { staged: self.chosen(signature, first), direct: None, fetches: false });
        }
        let staged = self.best(signature, false, false, None, Some(first.1.channels))?;
        // Cutting again can leave the last channels empty, but they still take part.
        let staged = (staged.0, Geometry { channels: first.1.channels, ..staged.1 });
        let (staged, direct) = (self.chosen(signature, staged), Some(self.chosen(signature, first)));
        Some(Choice { staged, direct, fetches: may_fetch && first.0.route == Route::Read })
    }

    /// A fetch only copies. Where a part has several readers, they are better served by one slot.
    fn may_fetch(&self, signature: &Signature) -> bool {
        let has_one_reader = match signature.collective {
            Collective::AllToAll | Collective::Gather | Collective::Scatter => true,
            collective => self.machine.topology.ranks() == 2 && !collective.reduces(),
        };
        has_one_reader && self.machine.fetched_bytes.contains(&signature.bytes())
    }

    fn best(
        &self,
        signature: &Signature,
        may_be_direct: bool,
        may_fetch: bool,
        forced: Option<Variant>,
        channels: Option<u32>,
    ) -> Option<(Variant, Geometry)> {
        let (collective, dtype, bytes) = (signature.collective, signature.dtype, signature.bytes());
        let shape = Shape { collective, ranks: self.machine.topology.ranks(), root: 0 };
        let widening = (dtype.accumulator_size() / dtype.size()) as u64;
        let hint = self.policy.hints.iter().find(|hint| hint.collective == collective);
        let rule = (self.policy.rules.iter())
            .find(|r| r.collective == collective && r.reachable == may_be_direct && bytes <= r.up_to_bytes);

        let admitted = self.loads[&collective].iter().filter(|load| match forced {
            Some(forced) => load.variant() == forced,
            None => {
                let route = load.variant().route;
                self.keeps_bits(signature, load.variant())
                    && (may_be_direct || !route.is_direct() || (may_fetch && route == Route::Read))
            }
        });
        let ranked = admitted.map(|load| {
            let variant = load.variant();
            let (geometry, time) = load.predict(&self.machine, shape, bytes, widening, channels);
            let demerits = [
                self.policy.algorithm.is_some_and(|wanted| wanted != variant.algorithm()),
                self.policy.protocol.is_some_and(|wanted| wanted != variant.protocol),
                hint.is_some_and(|hint| !hint.protocols.contains(&variant.protocol)),
                rule.is_some_and(|rule| rule.variant != variant),
                // Alone, a rank has only a copy to make.
                self.machine.topology.ranks() == 1 && variant.route != Route::Read,
            ];
            let hinted = hint.is_some_and(|hint| hint.algorithms.contains(&variant.algorithm()));
            (demerits, if hinted { time / HINT_TOLERANCE } else { time }, (variant, geometry))
        });
        ranked.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))).map(|(.., best)| best)
    }

    fn keeps_bits(&self, signature: &Signature, variant: Variant) -> bool {
        let order_matters = signature.collective.reduces()
            && signature.dtype.is_float()
            && !matches!(signature.op, Op::Min | Op::Max);
        !order_matters
            || variant.algorithm().is_canonical_on(&self.machine.topology)
            || self.policy.any_order
            || self.policy.algorithm == Some(variant.algorithm())
    }

    fn chosen(&mut self, signature: &Signature, (variant, geometry): (Variant, Geometry)) -> Chosen {
        let (collective, rank) = (signature.collective, self.rank);
        let shape = Shape { collective, ranks: self.machine.topology.ranks(), root: signature.root as usize };
        let plan = self.plans.entry((variant, shape)).or_insert_with(|| {
            Arc::new(
                variant
                    .plan(shape, &self.machine.topology, rank)
                    .expect("a variant serves every root and rank, or none"),
            )
        });
        Chosen { plan: plan.clone(), geometry }
    }
}
