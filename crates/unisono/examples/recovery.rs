//! Fits a line by gradient descent on four processes, and goes on with three when one is killed.
//!
//! It starts its own ranks, because most launchers end the whole job when one rank dies.

use std::error::Error;
use std::process::Command;

use unisono::{Collectives, Communicator, Device, ErrorKind, InPlace, Op, UniqueId};

const RANKS: usize = 4;
const SAMPLES: usize = 96;
const STEPS: u32 = 400;
const LEARNING_RATE: f64 = 0.5;
const TRUE_WEIGHTS: [f64; 2] = [3.0, -1.0];
const DOOMED_RANK: usize = 2;
const FATAL_STEP: u32 = 20;

fn main() -> Result<(), Box<dyn Error>> {
    if std::env::var_os("UNISONO_RANK").is_some() {
        return Ok(train(Communicator::from_env(Device::Host)?)?);
    }
    let (id, program) = (UniqueId::new()?, std::env::current_exe()?);
    let start = |rank: usize| {
        let place = [("UNISONO_ID", id.to_string()), ("UNISONO_RANK", rank.to_string())];
        Command::new(&program).envs(place).env("UNISONO_RANKS", RANKS.to_string()).spawn()
    };
    let ranks: Vec<_> = (0..RANKS).map(start).collect::<Result<_, _>>()?;
    let ends: Vec<_> = ranks.into_iter().map(|mut rank| rank.wait()).collect::<Result<_, _>>()?;
    match (0..RANKS).find(|&rank| rank != DOOMED_RANK && !ends[rank].success()) {
        Some(rank) => Err(format!("rank {rank} ended with {}", ends[rank]).into()),
        None => Ok(()),
    }
}

fn train(mut communicator: Communicator) -> unisono::Result<()> {
    let is_doomed = communicator.rank() == DOOMED_RANK;
    let (mut step, mut weights) = (0, [0.0; 2]);
    while step < STEPS {
        if is_doomed && step == FATAL_STEP {
            // SAFETY: the call takes no pointer.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        // A failed call leaves its output unspecified, so the weights are never an output.
        let mut gradient = gradient(weights, communicator.rank(), communicator.ranks());
        match communicator.all_reduce(InPlace, &mut gradient, Op::Sum) {
            Ok(()) => {
                weights = [0, 1].map(|index| weights[index] - LEARNING_RATE * gradient[index]);
                step += 1;
            }
            Err(error) => {
                let (ErrorKind::Remote, Some(lost)) = (error.kind(), error.rank()) else { return Err(error) };
                communicator = communicator.shrink(&[lost])?;
                // Some survivors may have finished the step that failed on others, so all restart from one state.
                let mut state = [f64::from(step), weights[0], weights[1]];
                communicator.broadcast(InPlace, &mut state, 0)?;
                (step, weights) = (state[0] as u32, [state[1], state[2]]);
                if communicator.rank() == 0 {
                    println!("step {step}: {error}\ngoing on with {} ranks", communicator.ranks());
                }
            }
        }
    }
    assert!(weights.iter().zip(TRUE_WEIGHTS).all(|(found, wanted)| (found - wanted).abs() < 1e-6));
    if communicator.rank() == 0 {
        println!("step {step}: slope {:.4}, intercept {:.4}", weights[0], weights[1]);
    }
    Ok(())
}

/// One rank's share of the gradient of the mean squared error. The samples are dealt to whoever is left.
fn gradient([slope, intercept]: [f64; 2], rank: usize, ranks: usize) -> [f64; 2] {
    (rank..SAMPLES).step_by(ranks).fold([0.0; 2], |sum, sample| {
        let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
        let miss = (slope - TRUE_WEIGHTS[0]) * x + (intercept - TRUE_WEIGHTS[1]);
        [sum[0] + miss * x / SAMPLES as f64, sum[1] + miss / SAMPLES as f64]
    })
}
