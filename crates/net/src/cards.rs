//! Which of a machine's network cards a rank sends through.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use unisono_bootstrap::{Session, lock};
use unisono_pci::{Device, Distance};

/// The most cards that a GPU sends through.
const MOST_RAILS: usize = 4;

/// Where a rank is in its machine.
pub struct Locality {
    gpu: Option<Device>,
    /// Spreads ranks over the cards that are equally good.
    turn: usize,
    /// Those of the machine's ranks, each once.
    gpus: Vec<Device>,
    /// Which of the GPU's cards to choose, and how many the last choice has found it to have.
    pub rail: usize,
    rails: Cell<usize>,
}

/// What tells a good card from a bad one.
#[derive(Clone, Debug, Default)]
pub struct Card {
    pub device: Option<Device>,
    /// In any unit.
    pub speed: u64,
}

impl Locality {
    /// A GPU keeps the turn and the `near` GPUs that it had in its first communicator, where it usually has all its
    /// neighbours. In later ones each may be the only rank of its machine, and all would take the first card.
    pub fn new(session: &Session, gpu: Option<&str>, near: &[&str]) -> Self {
        type Place = (usize, Vec<Device>);
        static PLACES: Mutex<BTreeMap<Option<String>, Place>> = Mutex::new(BTreeMap::new());
        let place = || {
            let gpus = BTreeSet::from_iter(near).into_iter().filter_map(|bus| Device::at(bus));
            ((0..session.rank()).filter(|&rank| session.is_near(rank)).count(), gpus.collect())
        };
        let (turn, gpus) = lock(&PLACES).entry(gpu.map(str::to_owned)).or_insert_with(place).clone();
        Self { gpu: gpu.and_then(Device::at), turn, gpus, rail: 0, rails: Cell::new(1) }
    }

    pub fn rails(&self) -> usize {
        self.rails.get()
    }

    /// The index of one of the nearest cards, and among those of the fastest. Cards under a GPU's own PCIe switches are
    /// shared out among the GPUs there.
    pub fn choose(&self, cards: &[Card]) -> usize {
        let cost = |index: usize| {
            let pair = self.gpu.as_ref().zip(cards[index].device.as_ref());
            (pair.map_or(Distance::System, |(gpu, card)| gpu.distance(card)), Reverse(cards[index].speed))
        };
        let least = (0..cards.len()).map(cost).min();
        let best: Vec<_> = (0..cards.len()).filter(|&index| Some(cost(index)) == least).collect();
        let (distance, _) = cost(best[0]);
        if let Some(card) = cards[best[0]].device.as_ref().filter(|_| distance <= Distance::Switches) {
            let sharers = self.gpus.iter().filter(|gpu| gpu.distance(card) <= distance).count();
            self.rails.set(best.len().div_ceil(sharers.max(1)).min(MOST_RAILS));
        }
        best[(self.turn * self.rails() + self.rail) % best.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_takes_the_nearest_cards_and_equals_are_shared_out() {
        let root = tempfile::tempdir().unwrap();
        let device = |buses: &str, socket: &str| {
            let path =
                buses.split('/').fold(root.path().to_owned(), |path, bus| path.join(format!("0000:{bus}.0")));
            std::fs::create_dir_all(&path).unwrap();
            std::fs::write(path.join("numa_node"), socket).unwrap();
            Device::behind(path)
        };
        let switched = |port: u8| device(&format!("00:01/01:00/02:0{port}/1{port}:00"), "0");
        let cards =
            [(switched(0), 100), (switched(1), 400), (switched(2), 400), (device("80:01/81:00", "1"), 400)];
        let cards = cards.map(|(device, speed)| Card { device, speed });
        let gpus =
            [switched(3), switched(4), device("80:02/82:00", "1"), device("80:03/83:00", "1"), None, None];
        let chosen = |gpus: &[Option<Device>]| {
            let of_turn = |turn: usize| {
                let near = gpus.iter().flatten().cloned().collect();
                let mut own =
                    Locality { gpu: gpus[turn].clone(), turn, gpus: near, rail: 0, rails: Cell::new(1) };
                let mut chosen = Vec::new();
                while own.rail < own.rails() {
                    chosen.push(own.choose(&cards));
                    own.rail += 1;
                }
                chosen
            };
            Vec::from_iter((0..gpus.len()).map(of_turn))
        };
        assert_eq!(chosen(&gpus), [[1], [2], [3], [3], [2], [3]]);
        assert_eq!(chosen(&gpus[1..3]), [vec![1, 2], vec![3]]);
    }
}
