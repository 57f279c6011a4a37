//! Which GPUs the program is shown, and which card each is on.

use std::cell::Cell;
use std::sync::{LazyLock, OnceLock};

use crate::loader::variable;

/// A number that no machine has, so that NVIDIA's library gives its own error.
const NO_DEVICE: i32 = 1 << 20;

thread_local! {
    /// The GPU that this thread chose last.
    pub static CHOSEN: Cell<i32> = const { Cell::new(0) };
}

/// What `unisono preload` has found, as `GPUS NAME=UUID...`. Without it nothing is changed.
pub static MACHINE: LazyLock<Option<Machine>> = LazyLock::new(|| {
    let mut words = variable(c"_UNISONO_GPUS")?.to_str().ok()?.split(' ');
    let gpus = words.next()?.parse().ok()?;
    let card =
        |word: &str| word.split_once('=').map(|(name, uuid)| Card { name: name.into(), uuid: uuid.into() });
    Some(Machine {
        gpus,
        cards: words.map(card).collect::<Option<Vec<_>>>().filter(|cards| !cards.is_empty())?,
    })
});

pub struct Machine {
    pub gpus: usize,
    pub cards: Vec<Card>,
}

pub struct Card {
    /// What `CUDA_VISIBLE_DEVICES` calls it for the driver.
    name: String,
    pub uuid: String,
}

/// The shown GPUs that this process's `CUDA_VISIBLE_DEVICES` leaves.
pub struct View {
    machine: &'static Machine,
    /// By the program's number: the driver's number of its card.
    devices: Vec<usize>,
    /// By the driver's number: the card's place in the machine.
    cards: Vec<usize>,
}

impl Machine {
    pub fn card_of(&self, gpu: usize) -> usize {
        gpu % self.cards.len()
    }

    /// How many of the shown GPUs share the card.
    pub fn gpus_on(&self, card: usize) -> usize {
        (0..self.gpus).filter(|&gpu| self.card_of(gpu) == card).count().max(1)
    }

    /// As in CUDA, the list ends at an entry that names no GPU, and one that repeats a number names none at all.
    fn visible(&self, list: &str) -> Vec<usize> {
        let mut visible = Vec::new();
        for entry in list.split(',').map(str::trim) {
            let has_uuid = |gpu: &usize| {
                entry.starts_with("GPU-")
                    && self.cards[self.card_of(*gpu)].uuid.starts_with(entry)
                    && !visible.contains(gpu)
            };
            match entry.parse().ok().or_else(|| (0..self.gpus).find(has_uuid)).filter(|&gpu| gpu < self.gpus)
            {
                Some(gpu) if visible.contains(&gpu) => return Vec::new(),
                Some(gpu) => visible.push(gpu),
                None => break,
            }
        }
        visible
    }
}

impl View {
    /// Reads the variable now.
    pub fn read() -> Option<Self> {
        let machine = MACHINE.as_ref()?;
        let visible = variable(c"CUDA_VISIBLE_DEVICES")
            .map_or_else(|| (0..machine.gpus).collect(), |list| machine.visible(&list.to_string_lossy()));
        let mut cards = Vec::new();
        let mut number = |gpu| {
            let card = machine.card_of(gpu);
            cards.iter().position(|&known| known == card).unwrap_or_else(|| {
                cards.push(card);
                cards.len() - 1
            })
        };
        Some(Self { machine, devices: visible.into_iter().map(&mut number).collect(), cards })
    }

    /// As in CUDA, the variable is read at the first call.
    pub fn get() -> Option<&'static Self> {
        static VIEW: OnceLock<Option<View>> = OnceLock::new();
        VIEW.get_or_init(Self::read).as_ref()
    }

    pub fn count(&self) -> i32 {
        self.devices.len() as i32
    }

    /// The `CUDA_VISIBLE_DEVICES` that the driver is to see.
    pub fn list_for_driver(&self) -> String {
        self.cards.iter().map(|&card| &*self.machine.cards[card].name).collect::<Vec<_>>().join(",")
    }
}

/// The driver's number for a shown GPU. Negative numbers have meanings of their own.
pub fn real(shown: i32) -> i32 {
    match (View::get(), usize::try_from(shown)) {
        (Some(view), Ok(shown)) => view.devices.get(shown).map_or(NO_DEVICE, |&real| real as i32),
        _ => shown,
    }
}

/// A shown GPU on the card of this number: the `preferred` if that is on it, and otherwise the first.
pub fn shown(card: i32, preferred: i32) -> i32 {
    let first = || View::get()?.devices.iter().position(|&real| real as i32 == card);
    if real(preferred) == card { preferred } else { first().map_or(card, |first| first as i32) }
}

/// Into how many shares the memory of the card of this number is divided.
pub fn shares(card: i32) -> usize {
    View::get().and_then(|view| Some(view.machine.gpus_on(*view.cards.get(card as usize)?))).unwrap_or(1)
}

/// Whether they are two shown GPUs on one card.
pub fn are_twins(one: i32, other: i32) -> bool {
    one != other && real(one) == real(other) && real(one) != NO_DEVICE
}
