//! Learns a process's place in its job from the variables that its launcher set.

use crate::settings::Settings;
use crate::{Result, UniqueId, refuse};

/// The variables of one launcher.
struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    /// How many of the ranks are on this machine.
    local_ranks: &'static str,
    /// Together they tell this job from others on the machine.
    job: &'static [&'static str],
}

/// Innermost first, since torchrun and mpirun are often started by srun.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_ranks: "LOCAL_WORLD_SIZE",
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_ranks: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    // Hydra, the mpirun of MPICH and Intel MPI, names no job. Slurm's PMI-2 sets the same variables, and does.
    Launcher { rank: "PMI_RANK", ranks: "PMI_SIZE", local_ranks: "MPI_LOCALNRANKS", job: &["PMI_JOBID"] },
    Launcher {
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        local_ranks: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// A process's place in its job.
#[derive(Debug)]
pub(crate) struct Launch {
    pub id: UniqueId,
    pub rank: usize,
    pub ranks: usize,
}

/// This process's number among the ranks that its launcher started on this machine, for
/// [`Device::auto`](crate::Device::auto). It is 0 without a launcher.
pub fn local_rank() -> Result<usize> {
    Ok(Launch::from_env()?.rank)
}

impl Launch {
    pub fn from_env() -> Result<Self> {
        Self::find(&Settings::from_env()?, |name| std::env::var(name).ok())
    }

    fn find(settings: &Settings, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        match (settings.id, settings.rank, settings.ranks) {
            (Some(id), Some(rank), Some(ranks)) => return Ok(Self { id, rank, ranks }),
            (_, None, None) => {}
            _ => refuse!(
                InvalidUsage,
                "set all of UNISONO_ID, UNISONO_RANK and UNISONO_RANKS, or use `unisono run`"
            ),
        }
        for launcher in &LAUNCHERS {
            let (Some(rank), Some(ranks)) = (variable(launcher.rank), variable(launcher.ranks)) else {
                continue;
            };
            let (rank, ranks) = (number(launcher.rank, &rank)?, number(launcher.ranks, &ranks)?);
            if let Some(local) =
                variable(launcher.local_ranks).filter(|local| local.trim().parse() != Ok(ranks))
            {
                let name = launcher.local_ranks;
                refuse!(
                    InvalidUsage,
                    "the job has {ranks} ranks but {name} is {local:?}; run all on one machine"
                );
            }
            let id = settings.id.unwrap_or_else(|| launcher.id(&variable));
            return Ok(Self { id, rank, ranks });
        }
        Ok(Self { id: UniqueId::new()?, rank: 0, ranks: 1 })
    }
}

impl Launcher {
    fn id(&self, variable: impl Fn(&str) -> Option<String>) -> UniqueId {
        let job: Vec<_> = self.job.iter().filter_map(|name| variable(name)).collect();
        // Where the launcher names no job, its ranks are known by being its children.
        let parent = job.is_empty().then(std::os::unix::process::parent_id);
        UniqueId::from_name(&format!("{} {job:?} {parent:?}", self.rank))
    }
}

fn number(name: &str, text: &str) -> Result<usize> {
    let Ok(number) = text.trim().parse() else {
        refuse!(InvalidArgument, "{name} has a bad value: {text:?} is not a whole number")
    };
    Ok(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &str) -> Result<Launch> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Launch::find(&Settings::default(), |name| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned()))
    }

    #[test]
    fn each_launcher_gives_a_rank_and_an_id_for_its_job() {
        for template in [
            "RANK=<rank> WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 MASTER_PORT=<job> SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
            "OMPI_COMM_WORLD_RANK=<rank> OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=<job>",
            "PMI_RANK=<rank> PMI_SIZE=4 PMI_JOBID=<job>",
            "SLURM_PROCID=<rank> SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=<job>",
        ] {
            let launch = |rank, job| find(&template.replace("<rank>", rank).replace("<job>", job)).unwrap();
            assert_eq!((launch("3", "1").rank, launch("3", "1").ranks), (3, 4));
            assert_eq!(launch("3", "1").id, launch("0", "1").id);
            assert_ne!(launch("3", "1").id, launch("3", "2").id);
        }
    }

    #[test]
    fn without_a_launcher_a_process_is_alone() {
        assert_eq!(find("SLURM_PROCID=0").unwrap().ranks, 1);
    }

    #[test]
    fn bad_launches_are_explained() {
        for (variables, cause) in [
            ("RANK=x WORLD_SIZE=2", "RANK has a bad value"),
            ("RANK=0 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8", "one machine"),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)", "one machine"),
        ] {
            assert!(find(variables).unwrap_err().to_string().contains(cause), "{variables}");
        }
        let partial = Settings { rank: Some(1), ..Settings::default() };
        assert!(Launch::find(&partial, |_| None).unwrap_err().to_string().contains("UNISONO_RANKS"));
    }
}
