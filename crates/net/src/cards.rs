//! Which of a machine's network cards a rank sends through.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Mutex;

use unisono_bootstrap::{Session, lock};
use unisono_pci::{Device, Distance};

/// Where a rank is in its machine.
pub struct Locality {
    gpu: Option<Device>,
    /// Spreads ranks over the cards that are equally good.
    turn: usize,
}

/// What tells a good card from a bad one.
#[derive(Clone, Debug, Default)]
pub struct Card {
    pub device: Option<Device>,
    /// In any unit.
    pub speed: u64,
}

impl Locality {
    /// A GPU keeps the turn that it had in its first communicator, where it usually has all its neighbours. In later
    /// ones each may be the only rank of its machine, and all would take the first card.
    pub fn new(session: &Session, gpu: Option<&str>) -> Self {
        static TURNS: Mutex<BTreeMap<Option<String>, usize>> = Mutex::new(BTreeMap::new());
        let place = || (0..session.rank()).filter(|&rank| session.is_near(rank)).count();
        let turn = *lock(&TURNS).entry(gpu.map(str::to_owned)).or_insert_with(place);
        Self { gpu: gpu.and_then(Device::at), turn }
    }

    /// The index of one of the nearest cards, and among those of the fastest.
    pub fn choose(&self, cards: &[Card]) -> usize {
        let cost = |index: usize| {
            let pair = self.gpu.as_ref().zip(cards[index].device.as_ref());
            (pair.map_or(Distance::System, |(gpu, card)| gpu.distance(card)), Reverse(cards[index].speed))
        };
        let least = (0..cards.len()).map(cost).min();
        let best: Vec<_> = (0..cards.len()).filter(|&index| Some(cost(index)) == least).collect();
        best[self.turn % best.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_takes_the_nearest_card_and_equals_are_shared_out() {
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
        let chosen = gpus.into_iter().enumerate().map(|(turn, gpu)| Locality { gpu, turn }.choose(&cards));
        assert_eq!(Vec::from_iter(chosen), [1, 2, 3, 3, 2, 3]);
    }
}
