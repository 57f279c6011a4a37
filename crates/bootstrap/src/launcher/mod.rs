//! Learns a process's place in its job from the variables that its launcher set, and the job's id.
//!
//! On one machine the id comes from the launcher's name for the job. Across machines rank 0 makes a random one, which
//! travels through the launcher. Without such a launcher the ranks meet at `MASTER_ADDR`.

mod carrier;
mod pmix;
mod source;
mod torch_store;
mod variables;

use std::sync::Mutex;
use std::time::Duration;

use source::Source;
use variables::{Place, Variables};

use crate::{AbortFlag, Claim, Error, ErrorKind, Result, UniqueId, lock};

/// What `unisono run` or the user has set, which comes before any other launcher's variables.
#[derive(Clone, Copy, Default)]
pub struct Given {
    /// `UNISONO_ID`.
    pub id: Option<UniqueId>,
    /// `UNISONO_RANK`.
    pub rank: Option<usize>,
    /// `UNISONO_RANKS`.
    pub ranks: Option<usize>,
}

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
    /// If nothing names the job, the variables that this rank of another job could share.
    shared: Option<Vec<&'static str>>,
}

/// The number that a launcher has given this process among the ranks of its machine, or 0.
pub fn local_rank() -> Result<usize> {
    Ok(Place::find(&variable)?.local_rank)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|text| !text.trim().is_empty())
}

impl Launch {
    /// Reads the variables, and waits for nobody.
    pub fn new(given: Given) -> Result<Self> {
        Self::find(&given, &variable)
    }

    /// The job's id. A process's first call may wait: across machines until every rank has made its own, and in a job
    /// without a name for a rival.
    pub fn id(&self, timeout: Option<Duration>, abort: &AbortFlag) -> Result<UniqueId> {
        // They are held for good, so that a job which starts later finds them.
        static CLAIMS: Mutex<Vec<(usize, Claim)>> = Mutex::new(Vec::new());
        let id = self.source.id(self.rank, self.ranks, timeout, abort)?.for_whole_job();
        let is_claimed = || lock(&CLAIMS).iter().any(|(rank, claim)| (*rank, claim.id) == (self.rank, id));
        let Some(shared) = self.shared.as_ref().filter(|_| !is_claimed()) else { return Ok(id) };
        let mut claim = Claim::take(id, self.rank)?;
        claim.await_rivals(shared, Some(abort))?;
        let id = claim.id;
        lock(&CLAIMS).extend(claim.is_held().then_some((self.rank, claim)));
        Ok(id)
    }

    fn find(given: &Given, variable: Variables) -> Result<Self> {
        const INCOMPLETE: &str =
            "set all of UNISONO_ID, UNISONO_RANK and UNISONO_RANKS, or use `unisono run`";
        match (given.id, given.rank, given.ranks) {
            (Some(id), Some(rank), Some(ranks)) => {
                return Ok(Self { rank, ranks, local_rank: rank, source: Source::Known(id), shared: None });
            }
            (_, None, None) => {}
            _ => return Err(Error::new(ErrorKind::InvalidUsage, INCOMPLETE)),
        }
        let place = Place::find(variable)?;
        place.check_alone(variable)?;
        let (source, shared) = match given.id {
            Some(_) if place.launchers.is_empty() => {
                return Err(Error::new(ErrorKind::InvalidUsage, INCOMPLETE));
            }
            Some(id) => (Source::Known(id), None),
            None => Source::find(&place, variable)?,
        };
        Ok(Self { rank: place.rank, ranks: place.ranks, local_rank: place.local_rank, source, shared })
    }
}

#[cfg(test)]
mod tests {
    use super::carrier::Carrier;
    use super::*;

    fn find(variables: &str) -> Result<Launch> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Launch::find(&Given::default(), &|name| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned()))
    }

    #[test]
    fn each_launcher_gives_a_rank_and_an_id_for_its_job() {
        let by_hand = "RANK=<rank> WORLD_SIZE=4 MASTER_ADDR=localhost MASTER_PORT=29500";
        let srun = "SLURM_PROCID=<rank> SLURM_STEP_NUM_TASKS=4";
        for template in [
            "RANK=<rank> WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 MASTER_PORT=<job> SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
            "OMPI_COMM_WORLD_RANK=<rank> OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=<job> MASTER_PORT=<rank>",
            "PMI_RANK=<rank> PMI_SIZE=4 PMI_JOBID=<job>",
            "PALS_RANKID=<rank> PALS_LOCAL_SIZE=4 WORLD_SIZE=4 PALS_APID=<job> PMIX_RANK=<rank>",
            &format!("{srun} SLURM_JOB_ID=7 SLURM_STEP_ID=<job>"),
            &format!("{by_hand} {srun} SLURM_JOB_ID=7 SLURM_STEP_ID=<job>"),
            &format!("{by_hand} {srun} SLURM_ARRAY_JOB_ID=1 SLURM_JOB_ID=<job> SLURM_STEP_ID=0"),
            &format!("{by_hand} SLURM_PROCID=0 SLURM_ARRAY_JOB_ID=1 SLURM_JOB_ID=<job>"),
            &format!("{by_hand} PBS_JOBID=1[<job>]"),
            &format!("{by_hand} UNISONO_SECRET=<job> PMIX_RANK=0"),
        ] {
            let launch = |rank, job| find(&template.replace("<rank>", rank).replace("<job>", job)).unwrap();
            let id = |rank, job| launch(rank, job).source.id(0, 4, None, &AbortFlag::new()).unwrap();
            assert_eq!((launch("3", "1").rank, launch("3", "1").ranks), (3, 4));
            assert_eq!(id("3", "1"), id("0", "1"), "{template}");
            assert_ne!(id("3", "1"), id("3", "2"), "{template}");
        }
    }

    #[test]
    fn only_a_job_without_a_name_looks_for_rivals() {
        let looks =
            |more| find(&format!("RANK=0 WORLD_SIZE=2 MASTER_PORT=1 {more}")).unwrap().shared.is_some();
        assert!(looks("") && looks("SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"));
        assert!(
            !looks("TORCHELASTIC_RUN_ID=none")
                && !looks("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2")
        );
    }

    #[test]
    fn across_machines_the_launcher_carries_the_id() {
        let srun = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2(x2)";
        let torchrun =
            "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=29500";
        let pals = "PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 WORLD_SIZE=4";
        let store = || Source::Carried(Carrier::TorchStore("first".into(), 29500));
        for (variables, source) in [
            (format!("{srun} PMIX_RANK=3"), Source::Carried(Carrier::Pmix)),
            (format!("{srun} PMIX_RANK=3 RANK=3 WORLD_SIZE=4"), Source::Carried(Carrier::Pmix)),
            (format!("{pals} PMIX_RANK=3"), Source::Carried(Carrier::Pmix)),
            (format!("{srun} PMI_RANK=3 PMI_SIZE=4"), Source::Missing),
            (format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=True PMIX_RANK=1"), store()),
        ] {
            let launch = find(&variables).unwrap();
            assert_eq!((launch.rank, launch.local_rank, launch.source), (3, 1, source), "{variables}");
        }
        let launch = find(&format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=False")).unwrap();
        assert!(matches!(launch.source, Source::Stated { port: 29501, .. }));
    }

    #[test]
    fn without_a_launcher_a_process_is_alone() {
        for variables in [
            "",
            "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8",
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0",
            "WORLD_SIZE=1 LOCAL_RANK=0",
            "RANK=-1 LOCAL_RANK=-1",
            "RANK=0 WORLD_SIZE=1 PALS_RANKID=3",
            "PMIX_RANK=0 OMPI_APP_CTX_NUM_PROCS=1",
        ] {
            let launch = find(variables).unwrap();
            assert_eq!((launch.ranks, launch.source), (1, Source::Fresh), "{variables}");
        }
    }

    #[test]
    fn bad_launches_are_explained() {
        for (variables, cause) in [
            ("RANK=x WORLD_SIZE=2", "RANK has a bad value"),
            ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=-1", "LOCAL_RANK has a bad value"),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)", "--mpi=pmix"),
            ("RANK=0", "set WORLD_SIZE"),
            ("RANK=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "set WORLD_SIZE"),
            ("WORLD_SIZE=2", "set RANK"),
            ("LOCAL_RANK=1", "set RANK to this process's rank and WORLD_SIZE"),
            ("PMIX_RANK=0 PMIX_NAMESPACE=job", "set WORLD_SIZE"),
            ("PALS_RANKID=0 PALS_LOCAL_SIZE=1", "set WORLD_SIZE"),
            ("OMPI_COMM_WORLD_RANK=0", "set OMPI_COMM_WORLD_SIZE"),
            ("PMI_RANK=0", "set PMI_SIZE"),
            ("SLURM_PROCID=1", "set SLURM_STEP_NUM_TASKS"),
            ("ALPS_APP_PE=0", "set RANK"),
        ] {
            let error = find(variables).and_then(|launch| launch.id(None, &AbortFlag::new())).unwrap_err();
            assert!(error.to_string().contains(cause), "{variables}: {error}");
        }
        let id = Some(UniqueId::from_name("job"));
        for partial in [Given { rank: Some(1), ..Given::default() }, Given { id, ..Given::default() }] {
            assert!(Launch::find(&partial, &|_| None).unwrap_err().to_string().contains("UNISONO_RANKS"));
        }
    }
}
