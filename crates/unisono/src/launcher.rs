//! A process's place in its job, from its launcher and the settings.

use std::ops::Deref;

use unisono_bootstrap::launcher::{self, Given};

use crate::settings::Settings;
use crate::{Config, Result, UniqueId};

/// This process's number among the ranks that its launcher started on this machine, for
/// [`Device::auto`](crate::Device::auto). It is 0 without a launcher.
pub fn local_rank() -> Result<usize> {
    // A program that passes an id itself needs no more of a launcher than this.
    Settings::from_env()?.rank.map_or_else(launcher::local_rank, Ok)
}

/// A process's place in its job.
#[derive(Debug)]
pub struct Launch(launcher::Launch);

impl Launch {
    /// Reads the variables, and waits for nobody.
    pub fn from_env() -> Result<Self> {
        let Settings { id, rank, ranks, .. } = Settings::from_env()?;
        launcher::Launch::new(Given { id, rank, ranks }).map(Self)
    }

    /// The job's id, which is waited for as `config` says.
    pub fn id(&self, config: &Config) -> Result<UniqueId> {
        self.0.id(config.deadline(&Settings::from_env()?), &config.abort_handle.clone().unwrap_or_default().0)
    }
}

impl Deref for Launch {
    type Target = launcher::Launch;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
