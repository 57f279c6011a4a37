//! Fits a line by gradient descent on four processes, goes on with three when one is killed, and then takes in a
//! replacement.
//!
//! It starts its own ranks, because most launchers end the whole job when one rank dies.

use std::env;
use std::error::Error;
use std::process::Command;

use unisono::{Collectives, Communicator, Device, ErrorKind, InPlace, Op, UniqueId};

const RANKS: usize = 4;
const SAMPLES: usize = 96;
const LEARNING_RATE: f64 = 0.5;
const TRUE_WEIGHTS: [f64; 2] = [3.0, -1.0];
const DOOMED_RANK: usize = 2;
const FATAL_STEP: u32 = 20;
const REUNION_STEP: u32 = 40;
const LAST_STEP: u32 = 400;

#[derive(Default)]
struct Model {
    step: u32,
    weights: [f64; 2],
}

fn main() -> Result<(), Box<dyn Error>> {
    let (Ok(id), Ok(rank)) = (env::var("UNISONO_ID"), env::var("UNISONO_RANK")) else { return supervise() };
    let (id, rank, mut model): (UniqueId, usize, _) = (id.parse()?, rank.parse()?, Model::default());
    if env::args().all(|argument| argument != "replacement") {
        let mut communicator = Communicator::join(&id, rank, RANKS, Device::Host)?;
        model.train(&mut communicator, FATAL_STEP)?;
        if rank == DOOMED_RANK {
            // SAFETY: the call takes no pointer.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        model.train(&mut communicator, REUNION_STEP)?;
    }
    // The survivors and the replacement all work out the new id, so nobody has to send it.
    let mut communicator = Communicator::join(&id.derive(b"reunion"), rank, RANKS, Device::Host)?;
    model.take_from_rank_0(&communicator)?;
    model.train(&mut communicator, LAST_STEP)?;
    assert!(model.weights.iter().zip(TRUE_WEIGHTS).all(|(found, wanted)| (found - wanted).abs() < 1e-6));
    if rank == 0 {
        println!("step {}: slope and intercept are {:.4?}", model.step, model.weights);
    }
    Ok(())
}

fn supervise() -> Result<(), Box<dyn Error>> {
    let (id, program) = (UniqueId::new()?, env::current_exe()?);
    let start = |role: &str, rank: usize| {
        let place = [("UNISONO_ID", id.to_string()), ("UNISONO_RANK", rank.to_string())];
        Command::new(&program).arg(role).envs(place).spawn()
    };
    let mut ranks: Vec<_> = (0..RANKS).map(|rank| start("founder", rank)).collect::<Result<_, _>>()?;
    ranks[DOOMED_RANK].wait()?;
    ranks[DOOMED_RANK] = start("replacement", DOOMED_RANK)?;
    let ends: Vec<_> = ranks.into_iter().map(|mut rank| rank.wait()).collect::<Result<_, _>>()?;
    match (0..RANKS).find(|&rank| !ends[rank].success()) {
        Some(rank) => Err(format!("rank {rank} ended with {}", ends[rank]).into()),
        None => Ok(()),
    }
}

impl Model {
    /// Shrinks the communicator if a rank is lost on the way.
    fn train(&mut self, communicator: &mut Communicator, last_step: u32) -> unisono::Result<()> {
        while self.step < last_step {
            // A failed call leaves its output unspecified, so the weights are never an output.
            let mut gradient = gradient(self.weights, communicator.rank(), communicator.ranks());
            let Err(error) = communicator.all_reduce(InPlace, &mut gradient, Op::Sum) else {
                self.weights = [0, 1].map(|index| self.weights[index] - LEARNING_RATE * gradient[index]);
                self.step += 1;
                continue;
            };
            self.recover(communicator, error)?;
        }
        Ok(())
    }

    /// More ranks may be lost at any point of it.
    fn recover(&mut self, communicator: &mut Communicator, error: unisono::Error) -> unisono::Result<()> {
        if error.kind() != ErrorKind::Remote {
            return Err(error);
        }
        if communicator.rank() == 0 {
            println!("{error}");
        }
        let mut lost = error.lost().to_vec();
        *communicator = loop {
            match communicator.shrink(&lost) {
                Err(error) if error.lost().len() > lost.len() => lost = error.lost().to_vec(),
                outcome => break outcome?,
            }
        };
        // Some survivors may have finished the step that failed on others.
        self.take_from_rank_0(communicator).or_else(|error| self.recover(communicator, error))
    }

    fn take_from_rank_0(&mut self, communicator: &Communicator) -> unisono::Result<()> {
        let mut state = [f64::from(self.step), self.weights[0], self.weights[1]];
        communicator.broadcast(InPlace, &mut state, 0)?;
        (self.step, self.weights) = (state[0] as u32, [state[1], state[2]]);
        if communicator.rank() == 0 {
            println!("step {}: going on with {} ranks", self.step, communicator.ranks());
        }
        Ok(())
    }
}

/// One rank's share of the gradient of the mean squared error. The samples are dealt to whoever is left.
fn gradient([slope, intercept]: [f64; 2], rank: usize, ranks: usize) -> [f64; 2] {
    (rank..SAMPLES).step_by(ranks).fold([0.0; 2], |sum, sample| {
        let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
        let miss = (slope - TRUE_WEIGHTS[0]) * x + (intercept - TRUE_WEIGHTS[1]);
        [sum[0] + miss * x / SAMPLES as f64, sum[1] + miss / SAMPLES as f64]
    })
}
