//! `--gpus`: finds the real cards, and describes them to the library that shows more.

use std::env;

use unisono_gpu::MOST_RANKS_ON_A_GPU;
use unisono_gpu::driver::Vendor;

use crate::failure::{Context, Failure, Result};

/// `crates/shim` reads it.
pub const VARIABLE: &str = "_UNISONO_GPUS";
pub const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

pub fn count(text: &str) -> Result<usize, String> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or_else(|| "give a number of GPUs from 1".into())
}

/// How many cards are visible. It is an error if there are none.
pub fn cards(flag: &str) -> Result<usize> {
    match Vendor::Cuda.count().context(format!("{flag} needs an NVIDIA GPU"))? {
        0 => Err(Failure::Run(format!(
            "{flag} needs an NVIDIA GPU, and none is visible; {}",
            Vendor::Cuda.advice_on_missing_gpus()
        ))),
        cards => Ok(cards),
    }
}

/// The value of [`VARIABLE`]. An MPS daemon numbers its cards from 0, whatever they are called here.
pub fn describe(gpus: usize, is_under_mps: bool) -> Result<String> {
    if env::var_os(VARIABLE).is_some() {
        return Err(Failure::Usage("this runs under `preload --gpus` already; give --gpus once".into()));
    }
    let cards = cards("--gpus")?;
    if gpus > cards * MOST_RANKS_ON_A_GPU {
        return Err(Failure::Usage(format!(
            "--gpus {gpus} is too many: a card takes up to {MOST_RANKS_ON_A_GPU} ranks, and the number of visible cards \
             is {cards}"
        )));
    }
    let list = env::var(VISIBLE).ok().filter(|_| !is_under_mps).unwrap_or_default();
    let mut names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    (0..cards.min(gpus)).try_fold(gpus.to_string(), |description, card| {
        let name = names.next().map_or_else(|| card.to_string(), str::to_owned);
        let uuid = format!("{:032x}", u128::from_be_bytes(Vendor::Cuda.uuid(card)?));
        let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &uuid[part]);
        Ok(format!("{description} {name}=GPU-{}", parts.join("-")))
    })
}
