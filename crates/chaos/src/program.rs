//! A random program: steps in one order for all ranks, of which each takes those on its own communicators.

use std::fmt;

use fastrand::Rng;
use unisono::Collective;

use crate::call::{Call, Place};
use crate::fault::Fault;

/// The first communicator, whose rank numbers are the trial's.
pub const WORLD: usize = 0;

pub struct Step {
    pub communicator: usize,
    pub action: Action,
}

pub enum Action {
    Join,
    /// With the communicators that it makes. A rank is in at most one.
    Split(Vec<usize>),
    /// Makes each rank's buffer a window.
    Register,
    Group(Vec<Call>),
    /// A rank leaves. The others idle, and then make a shift among themselves.
    Without(usize, Call),
}

pub struct Program {
    pub steps: Vec<Step>,
    /// For each communicator, the trial's number for each of its ranks.
    pub members: Vec<Vec<usize>>,
    /// The most bytes in a call's part.
    largest: usize,
}

impl Program {
    /// Joins communicators of all ranks. Once any rank is past the barrier that follows, all have them.
    pub fn new(ranks: usize, communicators: usize, largest: usize) -> Self {
        let steps =
            (0..communicators).map(|communicator| Step { communicator, action: Action::Join }).collect();
        let mut program = Self { steps, members: vec![(0..ranks).collect(); communicators], largest };
        program.add_barrier();
        program
    }

    /// Where `rank` of the trial stands in a communicator.
    pub fn place(&self, communicator: usize, rank: usize) -> Option<Place> {
        let members = &self.members[communicator];
        members.iter().position(|&member| member == rank).map(|rank| Place { rank, ranks: members.len() })
    }

    pub fn add(&mut self, communicator: usize, action: Action) {
        self.steps.push(Step { communicator, action });
    }

    pub fn add_barrier(&mut self) {
        self.add(WORLD, Action::Group(vec![Call::of(Collective::Barrier, 0)]));
    }

    pub fn add_random_steps(&mut self, random: &mut Rng, most: usize) {
        for _ in 0..random.usize(..=most) {
            let communicator = random.usize(..self.members.len());
            match random.u8(..8) {
                // Ranks that share a GPU share its multiprocessors among all their communicators.
                0 if self.members.len() < 4 => self.add_split(random, communicator),
                1 => self.add(communicator, Action::Register),
                _ => {
                    let count = if random.bool() { 1 } else { random.usize(2..5) };
                    let calls =
                        (0..count).map(|_| self.random_call(random, communicator, Fault::None)).collect();
                    self.add(communicator, Action::Group(calls));
                }
            }
        }
    }

    pub fn random_call(&self, random: &mut Rng, communicator: usize, fault: Fault) -> Call {
        Call::random(random, self.members[communicator].len(), self.largest, fault)
    }

    pub fn add_split(&mut self, random: &mut Rng, parent: usize) {
        let mut members = self.members[parent].clone();
        random.shuffle(&mut members);
        let second = members.split_off(random.usize(1..=members.len()));
        // The others form a second communicator, or have no colour.
        let children = [members, if random.bool() { second } else { vec![] }];
        let first = self.members.len();
        self.members.extend(children.into_iter().filter(|members| !members.is_empty()));
        self.add(parent, Action::Split((first..self.members.len()).collect()));
    }
}

impl fmt::Display for Program {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for (number, Step { communicator, action }) in self.steps.iter().enumerate() {
            let action = match action {
                Action::Join => "join".to_owned(),
                Action::Split(children) => format!("split into {children:?}"),
                Action::Register => "register".to_owned(),
                Action::Without(rank, call) => format!("{call}, without rank {rank}"),
                Action::Group(calls) => calls.iter().map(Call::to_string).collect::<Vec<_>>().join(" + "),
            };
            writeln!(
                formatter,
                "  step {number}, on {communicator} {:?}: {action}",
                self.members[*communicator]
            )?;
        }
        Ok(())
    }
}
