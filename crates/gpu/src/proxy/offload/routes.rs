//! Which of a PE's rings leads to which PE.

use unisono_bootstrap::Session;

use crate::one_sided::layout::FAR_RINGS;

/// The PEs of a machine have the first rings, in their order, and the others take turns at the rest.
pub struct Routes {
    /// By PE.
    pub rings: Vec<u16>,
    /// By ring: its PE, or -1 if it has several.
    pub targets: Vec<i32>,
    pub near: usize,
}

impl Routes {
    pub fn new(session: &Session) -> Self {
        let (near, far): (Vec<_>, Vec<_>) = (0..session.ranks()).partition(|&pe| session.is_near(pe));
        let (mut rings, mut targets) = (vec![0; session.ranks()], Vec::new());
        let shared = (0..FAR_RINGS).cycle().map(|ring| near.len() + ring);
        for (ring, &pe) in (0..near.len()).chain(shared).zip(near.iter().chain(&far)) {
            rings[pe] = ring as u16;
            match targets.get_mut(ring) {
                Some(target) => *target = -1,
                None => targets.push(pe as i32),
            }
        }
        Self { rings, targets, near: near.len() }
    }
}
