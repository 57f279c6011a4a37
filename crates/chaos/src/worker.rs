//! One process of a trial: runs its ranks as threads, and then looks for what they have left.

use std::io::stdin;
use std::time::{Duration, Instant};

use unisono::UniqueId;

use crate::Result;
use crate::equipment::Equipment;
use crate::rank::Rank;
use crate::report::{Orders, Report};
use crate::resources::census;
use crate::trial::Trial;

pub fn serve() -> Result {
    let next_line = || stdin().lines().next().and_then(|line| line.ok()).ok_or("the supervisor has gone");
    let orders: Orders = serde_json::from_str(&next_line()?).map_err(|cause| cause.to_string())?;
    let trial = &Trial::new(orders.seed, orders.fault, orders.conditions);
    let id: UniqueId = orders.id.parse().map_err(|cause| format!("{cause}"))?;
    let ranks = &trial.processes[orders.process];
    // It outlives all ranks of the process, since a peer's kernel may use a buffer after its owner has failed.
    let equipment: unisono::Result<Vec<_>> = ranks.iter().map(|&rank| Equipment::new(trial, rank)).collect();
    let mut equipment = equipment.map_err(|error| error.to_string())?;
    let gpu = orders.conditions.gpu;
    let before = census(gpu);
    Report::Ready.send();
    next_line()?;

    std::thread::scope(|scope| {
        for (&rank, equipment) in ranks.iter().zip(&mut equipment) {
            scope.spawn(move || Rank::new(trial, rank, id, equipment).run());
        }
    });

    // A rank whose join has failed stays for a second, to tell those that are still on their way.
    let deadline = Instant::now() + trial.conditions.seconds(3);
    loop {
        let left: Vec<_> = census(gpu).into_iter().filter(|held| !before.contains(held)).collect();
        if left.is_empty() {
            return Ok(());
        } else if Instant::now() > deadline {
            return Err(format!("ranks {ranks:?} have left {left:?}"));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
