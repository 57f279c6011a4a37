//! The registry's plans, the checker that vouches for them, and selection among them.

mod faults;
mod lowering;
mod selection;
mod soundness;

use unisono_plan::{Collective, Shape, Topology};

fn shape(collective: Collective, ranks: usize, root: usize) -> Shape {
    Shape { collective, ranks, root: if collective.has_root() { root % ranks } else { 0 } }
}

/// Machines of `size` consecutive ranks, and one for the rest.
fn blocks(ranks: usize, size: usize) -> Topology {
    Topology::new((0..ranks).map(|rank| rank / size))
}

/// Machines of `least` to `least + 3` ranks, whose numbers are scattered.
fn uneven(ranks: usize, least: usize) -> Topology {
    let sizes = (0..).map(|machine| least + machine * 3 % 4).enumerate();
    let mut machines: Vec<_> =
        sizes.flat_map(|(machine, size)| std::iter::repeat_n(machine, size)).take(ranks).collect();
    (0..ranks).for_each(|rank| machines.swap(rank, (rank * rank + 7) % ranks));
    Topology::new(machines)
}
