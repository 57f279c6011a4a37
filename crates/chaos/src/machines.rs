//! Puts a trial's processes on their machines.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use unisono_testkit::{Cable, Namespace, Switch};

use crate::Result;
use crate::trial::{Conditions, Machines, Trial};

/// Makes the switch if trials need one. The supervisor moves beside it, since ranks meet at the maker of their id.
pub fn enter(conditions: Conditions) -> Result<Option<Switch>> {
    if conditions.machines != Some(Machines::Namespaces) {
        return Ok(None);
    }
    let switch = Switch::new().ok_or("cannot make network namespaces; try --machines pretended")?;
    File::open(switch.namespace.path())
        .and_then(|file| Ok(move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?))
        .map_err(|cause| format!("cannot enter a network namespace: {cause}"))?;
    Ok(Some(switch))
}

/// One trial's machines.
pub struct Cluster<'a> {
    /// By process.
    machines: &'a [usize],
    switch: Option<&'a Switch>,
    /// By machine, if there is a switch.
    namespaces: Vec<(Namespace, Cable)>,
}

impl<'a> Cluster<'a> {
    pub fn new(trial: &'a Trial, switch: Option<&'a Switch>) -> Self {
        let count = trial.machines.iter().max().map_or(0, |last| last + 1);
        let namespaces =
            (0..count).filter_map(|_| Some(switch?.machine(trial.seed.is_multiple_of(3)))).collect();
        Self { machines: &trial.machines, switch, namespaces }
    }

    /// This program, on the machine of `process`.
    pub fn command(&self, process: usize) -> io::Result<Command> {
        let (program, machine) = (std::env::current_exe()?, self.machines.get(process));
        if let Some((namespace, _)) = machine.and_then(|&machine| self.namespaces.get(machine)) {
            return Ok(namespace.command(program));
        }
        let mut command = Command::new(program);
        command.envs(machine.map(|machine| ("UNISONO_HOST_ID", machine.to_string())));
        Ok(command)
    }

    pub fn cut(&self, process: usize) {
        self.switch.expect("only namespaces are cut").cut(self.namespaces[self.machines[process]].1);
    }
}
