//! Learns a process's place in its job from the variables that its launcher set, and the job's id.
//!
//! On one machine the id comes from the launcher's name for the job. Across machines rank 0 makes a random one, which
//! travels through the launcher.

mod carrier;
mod pmix;
mod torch_store;

use carrier::Carrier;

use crate::settings::Settings;
use crate::{Config, Result, UniqueId, refuse};

/// The variables of one launcher.
#[derive(Debug)]
struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    local_rank: &'static str,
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
        local_rank: "LOCAL_RANK",
        local_ranks: "LOCAL_WORLD_SIZE",
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_ranks: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    // Hydra, the mpirun of MPICH and Intel MPI, names no job. Slurm's PMI-2 sets some of the same variables, and does.
    Launcher {
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_ranks: "MPI_LOCALNRANKS",
        job: &["PMI_JOBID"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_ranks: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// A process's place in its job.
#[derive(Debug)]
pub struct Launch {
    /// Its rank.
    pub rank: usize,
    /// How many ranks the job has.
    pub ranks: usize,
    /// Its number among those of its machine.
    pub local_rank: usize,
    source: Source,
}

/// Where the job's id comes from.
#[derive(Debug, PartialEq)]
enum Source {
    Known(UniqueId),
    Fresh,
    Carried(Carrier),
    Missing,
}

/// This process's number among the ranks that its launcher started on this machine, for
/// [`Device::auto`](crate::Device::auto). It is 0 without a launcher.
pub fn local_rank() -> Result<usize> {
    Ok(Launch::from_env()?.local_rank)
}

impl Launch {
    /// Reads the variables, and waits for nobody.
    pub fn from_env() -> Result<Self> {
        Self::find(&Settings::from_env()?, &|name| std::env::var(name).ok())
    }

    /// The job's id. Across machines, a process's first call waits until every rank has made its own.
    pub fn id(&self, config: &Config) -> Result<UniqueId> {
        match &self.source {
            Source::Known(id) => Ok(*id),
            Source::Fresh => UniqueId::for_this_machine(),
            Source::Carried(carrier) => carrier.id(self.rank, self.ranks, config),
            Source::Missing => refuse!(
                InvalidUsage,
                "the job spans machines, but its launcher offers no way to pass the unique id; start it with \
                 torchrun, Open MPI's mpirun or `srun --mpi=pmix`"
            ),
        }
    }

    fn find(settings: &Settings, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        match (settings.id, settings.rank, settings.ranks) {
            (Some(id), Some(rank), Some(ranks)) => {
                return Ok(Self { rank, ranks, local_rank: rank, source: Source::Known(id) });
            }
            (_, None, None) => {}
            _ => refuse!(
                InvalidUsage,
                "set all of UNISONO_ID, UNISONO_RANK and UNISONO_RANKS, or use `unisono run`"
            ),
        }
        let number_in = |name| variable(name).map(|text| number(name, &text)).transpose();
        let is_set = |launcher: &&Launcher| variable(launcher.rank).and(variable(launcher.ranks)).is_some();
        let Some(launcher) = LAUNCHERS.iter().find(is_set) else {
            return Ok(Self { rank: 0, ranks: 1, local_rank: 0, source: Source::Fresh });
        };
        let (rank, ranks) = (number_in(launcher.rank)?.unwrap_or(0), number_in(launcher.ranks)?.unwrap_or(1));
        // A script under srun may have set RANK and WORLD_SIZE from Slurm's own, and nothing else.
        let agrees = |other: &&Launcher| {
            number_in(other.rank).is_ok_and(|found| found == Some(rank))
                && number_in(other.ranks).is_ok_and(|found| found == Some(ranks))
        };
        let alike = || LAUNCHERS.iter().filter(agrees);
        let local_rank = alike().find_map(|other| number_in(other.local_rank).transpose()).transpose()?;
        let local_ranks = alike().find_map(|other| variable(other.local_ranks));
        let is_on_one_machine = local_ranks.is_none_or(|local| local.trim().parse() == Ok(ranks))
            && variable("UNISONO_HOST_ID").is_none_or(|host| host.trim().is_empty());
        let source = match settings.id {
            Some(id) => Source::Known(id),
            None if is_on_one_machine || ranks == 1 => Source::Known(launcher.id(variable)),
            None => Carrier::find(rank, variable)?.map_or(Source::Missing, Source::Carried),
        };
        Ok(Self { rank, ranks, local_rank: local_rank.unwrap_or(rank), source })
    }
}

impl Launcher {
    fn id(&self, variable: &dyn Fn(&str) -> Option<String>) -> UniqueId {
        let job: Vec<_> = self.job.iter().filter_map(|name| variable(name)).collect();
        // Where the launcher names no job, its ranks are known by being its children.
        let parent = job.is_empty().then(std::os::unix::process::parent_id);
        UniqueId::from_name(&format!("{} {job:?} {parent:?}", self.rank))
    }
}

fn number<T: std::str::FromStr>(name: &str, text: &str) -> Result<T> {
    let Ok(number) = text.trim().parse() else {
        refuse!(InvalidArgument, "{name} has a bad value: {text:?} is not a whole number within its range")
    };
    Ok(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &str) -> Result<Launch> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Launch::find(&Settings::default(), &|name| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned()))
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
            let id = |rank, job| launch(rank, job).id(&Config::new()).unwrap();
            assert_eq!((launch("3", "1").rank, launch("3", "1").ranks), (3, 4));
            assert_eq!(id("3", "1"), id("0", "1"));
            assert_ne!(id("3", "1"), id("3", "2"));
        }
    }

    #[test]
    fn across_machines_the_launcher_carries_the_id() {
        let srun = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2(x2)";
        let torchrun =
            "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=29500";
        let store = || Source::Carried(Carrier::TorchStore("first".into(), 29500));
        for (variables, source) in [
            (format!("{srun} PMIX_RANK=3"), Source::Carried(Carrier::Pmix)),
            (format!("{srun} PMIX_RANK=3 RANK=3 WORLD_SIZE=4"), Source::Carried(Carrier::Pmix)),
            (format!("{srun} PMI_RANK=3 PMI_SIZE=4"), Source::Missing),
            (format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=True PMIX_RANK=1"), store()),
            (format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=False"), Source::Missing),
        ] {
            let launch = find(&variables).unwrap();
            assert_eq!((launch.rank, launch.local_rank, launch.source), (3, 1, source), "{variables}");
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
            ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=-1", "LOCAL_RANK has a bad value"),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)", "--mpi=pmix"),
        ] {
            let error = find(variables).and_then(|launch| launch.id(&Config::new())).unwrap_err();
            assert!(error.to_string().contains(cause), "{variables}");
        }
        let partial = Settings { rank: Some(1), ..Settings::default() };
        assert!(Launch::find(&partial, &|_| None).unwrap_err().to_string().contains("UNISONO_RANKS"));
    }
}
