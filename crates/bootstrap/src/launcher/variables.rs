//! The variables that each launcher sets, and the place in a job that they give a process.

use crate::{Error, ErrorKind, Result};

/// Looks a variable up. An empty one is not set.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The variables of one launcher.
#[derive(Debug, PartialEq)]
pub struct Launcher {
    pub rank: &'static str,
    pub ranks: &'static str,
    local_rank: Option<&'static str>,
    /// How many of the ranks are on this machine.
    local_ranks: Option<&'static str>,
    /// Any one of them tells this job from the others in a batch job.
    job: &'static [&'static str],
}

/// Scripts, Kubernetes operators and people set these too.
const TORCHRUN: Launcher = Launcher {
    rank: "RANK",
    ranks: "WORLD_SIZE",
    local_rank: Some("LOCAL_RANK"),
    local_ranks: Some("LOCAL_WORLD_SIZE"),
    job: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
};
const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    ranks: "OMPI_COMM_WORLD_SIZE",
    local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
    local_ranks: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
    job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
};
/// Hydra, the mpirun of MPICH and Intel MPI, names no job. Other launchers set some of the same variables, and do.
const PMI: Launcher = Launcher {
    rank: "PMI_RANK",
    ranks: "PMI_SIZE",
    local_rank: Some("MPI_LOCALRANKID"),
    local_ranks: Some("MPI_LOCALNRANKS"),
    job: &["PMI_JOBID", "PALS_APID", "FLUX_JOB_ID"],
};
const SLURM: Launcher = Launcher {
    rank: "SLURM_PROCID",
    ranks: "SLURM_STEP_NUM_TASKS",
    local_rank: Some("SLURM_LOCALID"),
    local_ranks: Some("SLURM_STEP_TASKS_PER_NODE"),
    job: &["SLURM_STEP_ID"],
};
/// Neither it nor PMIx has a variable for the rank count, so the user gives that.
const PALS: Launcher = Launcher {
    rank: "PALS_RANKID",
    ranks: "WORLD_SIZE",
    local_rank: Some("PALS_LOCAL_RANKID"),
    local_ranks: Some("PALS_LOCAL_SIZE"),
    job: &["PALS_APID"],
};
const PMIX: Launcher = Launcher {
    rank: "PMIX_RANK",
    ranks: "WORLD_SIZE",
    local_rank: None,
    local_ranks: None,
    job: &["PMIX_NAMESPACE"],
};

/// Innermost first, since torchrun and mpirun are often started by srun. Those that lack a rank count come last.
const LAUNCHERS: [&Launcher; 6] = [&TORCHRUN, &OPEN_MPI, &PMI, &SLURM, &PALS, &PMIX];

/// Variables of launchers that are not served, each with the least value that betrays other ranks.
const OTHER_SIGNS: [(&str, usize); 5] = [
    ("PMI_ID", 0),
    ("ALPS_APP_PE", 0),
    ("MV2_COMM_WORLD_SIZE", 2),
    ("FLUX_JOB_SIZE", 2),
    ("HOROVOD_SIZE", 2),
];

/// What the launchers say of this process.
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
    pub local_rank: usize,
    /// Whether all ranks are on this machine, if that is known.
    pub is_local: Option<bool>,
    /// The one that decides, and those around it that say the same. None has started a process that is alone.
    pub launchers: Vec<&'static Launcher>,
}

impl Place {
    pub fn find(variable: Variables) -> Result<Self> {
        let number_in = |name| variable(name).map(|text| number::<usize>(name, &text)).transpose();
        let is_set = |launcher: &&Launcher| variable(launcher.rank).and(variable(launcher.ranks)).is_some();
        let Some(launcher) = LAUNCHERS.into_iter().find(is_set) else {
            return Ok(Self {
                rank: 0,
                ranks: 1,
                local_rank: 0,
                is_local: Some(true),
                launchers: Vec::new(),
            });
        };
        let (rank, ranks) = (number_in(launcher.rank)?.unwrap_or(0), number_in(launcher.ranks)?.unwrap_or(1));
        // A script under srun may have set RANK and WORLD_SIZE from Slurm's own, and nothing else.
        let agrees = |other: &&Launcher| {
            (*other == launcher || other.ranks != TORCHRUN.ranks)
                && number_in(other.rank).is_ok_and(|found| found == Some(rank))
                && number_in(other.ranks).is_ok_and(|found| found == Some(ranks))
        };
        let launchers: Vec<_> = LAUNCHERS.into_iter().filter(agrees).collect();
        let local_rank =
            launchers.iter().find_map(|other| number_in(other.local_rank?).transpose()).transpose()?;
        let local_ranks = launchers.iter().find_map(|other| variable(other.local_ranks?));
        let is_local = local_ranks.map(|local| local.trim().parse() == Ok(ranks));
        Ok(Self { rank, ranks, local_rank: local_rank.unwrap_or(rank), is_local, launchers })
    }

    /// Fails if this process would take itself for the whole job, though a variable says that it is one of several.
    pub fn check_alone(&self, variable: Variables) -> Result<()> {
        // A batch script, and the shell of an interactive job, are Slurm's task 0 and may start anything.
        let is_decided = self.launchers.first().is_some_and(|&launcher| *launcher != SLURM);
        if self.ranks != 1 || is_decided {
            return Ok(());
        }
        let reaches = |name: &'static str, least: usize| {
            let value = variable(name)?.trim().parse().ok().filter(|&value: &usize| value >= least)?;
            Some(format!("{name} is {value}"))
        };
        // An MPI_Init without a launcher sets PMIX_RANK in its own process.
        let is_singleton = variable("OMPI_APP_CTX_NUM_PROCS").is_some_and(|count| count == "1");
        let may_be_rank_0 = is_singleton || !self.launchers.is_empty();
        for launcher in LAUNCHERS {
            let sign = reaches(launcher.rank, usize::from(may_be_rank_0 || *launcher == SLURM))
                .or_else(|| reaches(launcher.ranks, 2))
                .or_else(|| reaches(launcher.local_rank?, 1))
                .or_else(|| reaches(launcher.local_ranks.filter(|_| *launcher != SLURM)?, 2));
            if let Some(sign) = sign {
                return incomplete(&sign, launcher, variable);
            }
        }
        let sign = OTHER_SIGNS.into_iter().find_map(|(name, least)| reaches(name, least));
        sign.map_or(Ok(()), |sign| incomplete(&sign, &TORCHRUN, variable))
    }

    /// The variables that tell this job from others, with their values.
    pub fn job_names(&self, variable: Variables) -> Vec<String> {
        let names = self.launchers.iter().flat_map(|launcher| launcher.job);
        names.filter_map(|name| Some(format!("{name}={}", variable(name)?))).collect()
    }

    pub fn may_be_under_hydra(&self) -> bool {
        self.launchers.contains(&&PMI)
    }

    pub fn is_under_bare_pmix(&self) -> bool {
        self.launchers.contains(&&PMIX)
    }
}

fn incomplete(sign: &str, launcher: &Launcher, variable: Variables) -> Result<()> {
    let missing = [(launcher.rank, "this process's rank"), (launcher.ranks, "the number of ranks")];
    let missing = missing.into_iter().filter(|(name, _)| variable(name).is_none());
    let missing: Vec<_> = missing.map(|(name, meaning)| format!("{name} to {meaning}")).collect();
    Err(Error::new(
        ErrorKind::InvalidUsage,
        format!(
            "{sign}, so this process seems to be a rank of a job, but its place there is unknown; set {}, or for a \
         process that is alone RANK=0 and WORLD_SIZE=1",
            missing.join(" and ")
        ),
    ))
}

pub fn number<T: std::str::FromStr>(name: &str, text: &str) -> Result<T> {
    let Ok(number) = text.trim().parse() else {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("{name} has a bad value: {text:?} is not a whole number within its range"),
        ));
    };
    Ok(number)
}
