//! Every plan that selection can offer a GPU fits the interpreter's fields, its shared memory and the outbox.

use unisono_plan::{Collective, Geometry, Protocol, Route, Shape, Topology, Variant};

use super::*;
use crate::layout::{MOST_OPERANDS, MOST_RANKS, OUTBOX_AREAS};

#[test]
fn every_plan_fits() {
    let variants =
        Variant::all().filter(|variant| (variant.protocol, variant.route) == (Protocol::Simple, Route::Push));
    let on_one = [2, 3, 5, 9, 17, 33, 63, MOST_RANKS as usize].map(Topology::one_machine);
    let on_several = [&[1, 1][..], &[1; 7], &[3, 1, 5], &[8; 8], &[2; 31]]
        .map(|sizes| Topology::of_sizes(sizes.iter().copied()));
    for topology in on_one.into_iter().chain(on_several) {
        let ranks = topology.ranks();
        for (variant, &collective) in
            variants.clone().flat_map(|v| Collective::ALL.iter().map(move |c| (v, c)))
        {
            let shape = Shape { collective, ranks, root: 0 };
            for (rank, plan) in (0..ranks).map_while(|rank| variant.plan(shape, &topology, rank)).enumerate()
            {
                let far = rank_set::of((0..ranks).filter(|&peer| !topology.share_machine(rank, peer)));
                let fits_outbox = (plan.phases.iter())
                    .flat_map(|phase| parcels(phase, far))
                    .all(|parcel| parcel.outbox < (OUTBOX_AREAS as usize * plan.slots).min(1 << u8::BITS));
                let fits_bytes =
                    plan.phases.len() <= u8::MAX.into() && plan.slots.max(plan.shares) <= 1 << u8::BITS;
                // As full as it may be when a call is added.
                let mut encoder = Encoder::new(far);
                encoder.begin(&vec![0; ranks], 4);
                while encoder.has_room() {
                    encoder.words.extend([0; 16]);
                }
                encoder.words.truncate(encoder.words.len() - 16);
                encoder.program(&Chosen {
                    plan: Arc::new(plan),
                    geometry: Geometry { chunk: 1, ..Geometry::default() },
                });
                let fits_operands =
                    encoder.phases.iter().all(|phase| u32::from(phase.operand_count) <= MOST_OPERANDS);
                // What `has_room` sets aside for a direct plan, views and links.
                let fits_words =
                    encoder.words.len() + size_of::<Item>() / 8 + 15 * ranks <= WORK_WORDS as usize;
                assert!(
                    fits_bytes && fits_outbox && fits_operands && fits_words,
                    "{variant}, {shape:?}, {topology:?}"
                );
            }
        }
    }
}
