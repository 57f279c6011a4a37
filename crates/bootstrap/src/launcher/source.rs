//! Where a launched job's id comes from.

use std::net::IpAddr;
use std::time::Duration;
use std::{fs, thread};

use super::carrier::Carrier;
use super::variables::{Place, Variables, number};
use crate::{
    AbortFlag, Error, ErrorKind, Result, SlowWait, Stopwatch, UniqueId, ancestors, check_interfaces, log,
};

/// What tells batch jobs apart, the tasks of an array too, under Slurm, PBS and LSF.
const BATCH_JOB: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX"];
const MASTER: [&str; 2] = ["MASTER_ADDR", "MASTER_PORT"];

#[derive(Debug, PartialEq)]
pub enum Source {
    Known(UniqueId),
    Fresh,
    Carried(Carrier),
    /// Rank 0 listens at this host and port.
    Stated {
        name: String,
        host: String,
        port: u16,
        may_resolve_late: bool,
    },
    Missing,
}

impl Source {
    /// Also gives the variables that a rival would share, if another job could get the same id.
    pub fn find(place: &Place, variable: Variables) -> Result<(Self, Option<Vec<&'static str>>)> {
        if place.ranks == 1 {
            return Ok((Self::Fresh, None));
        }
        let is_local = if variable("UNISONO_HOST_ID").is_some() { Some(false) } else { place.is_local };
        if (is_local == Some(false) || place.is_under_bare_pmix())
            && let Some(carrier) = Carrier::find(place.rank, variable)?
        {
            return Ok((Self::Carried(carrier), None));
        }
        let master = variable(MASTER[0]).zip(variable(MASTER[1])).filter(|(host, _)| match is_local {
            Some(is_local) => !is_local,
            None => !is_this_machine(host),
        });
        let (launcher, mut job) = (place.launchers[0], place.job_names(variable));
        if master.is_none() && place.may_be_under_hydra() {
            job.extend(hydra_proxy().map(|pid| format!("process {pid}")));
        }
        let shared = [&[launcher.rank, launcher.ranks, "UNISONO_SECRET"][..], &MASTER, &BATCH_JOB].concat();
        let shared = job.is_empty().then_some(shared);
        let secret = variable("UNISONO_SECRET").map(|text| text.trim().to_owned());
        let (address, batch_job) =
            (MASTER.map(|name| Some(variable(name)?.trim().to_lowercase())), BATCH_JOB.map(variable));
        let source = match master {
            Some((host, port)) => Self::Stated {
                // A secret admits other machines, which may be outside the batch job.
                name: format!("{job:?} {address:?} {:?}", secret.is_none().then_some(batch_job)),
                host,
                // MASTER_PORT itself is for PyTorch's store.
                port: number::<u16>(MASTER[1], &port)?.checked_add(1).unwrap_or(u16::MAX - 1),
                may_resolve_late: variable("KUBERNETES_SERVICE_HOST").is_some(),
            },
            None if is_local == Some(false) => Self::Missing,
            None => {
                // Under other launchers each rank may have a MASTER_PORT of its own.
                let address = (launcher.rank == "RANK" || job.is_empty()).then_some(address);
                let id = UniqueId::from_name(&format!("{job:?} {address:?} {batch_job:?} {secret:?}"));
                Self::Known(if is_local.is_none() { id.assumed_local() } else { id })
            }
        };
        Ok((source, shared))
    }

    pub fn id(
        &self,
        rank: usize,
        ranks: usize,
        timeout: Option<Duration>,
        abort: &AbortFlag,
    ) -> Result<UniqueId> {
        match self {
            Self::Known(id) => Ok(*id),
            Self::Fresh => UniqueId::for_this_machine(),
            Self::Carried(carrier) => {
                check_interfaces().and_then(|()| carrier.id(rank, ranks, timeout, abort))
            }
            Self::Stated { name, host, port, may_resolve_late } => {
                let resolve = || {
                    UniqueId::at(name, host, *port).map_err(|error| {
                        Error::new(ErrorKind::InvalidArgument, format!("{error}; check MASTER_ADDR"))
                    })
                };
                if *may_resolve_late { retry(rank, timeout, abort, resolve) } else { resolve() }
            }
            Self::Missing => Err(Error::new(
                ErrorKind::InvalidUsage,
                "the job spans machines, but its launcher offers no way to pass the unique id; start it with \
                 torchrun, Open MPI's mpirun or `srun --mpi=pmix`, or set MASTER_ADDR, MASTER_PORT and UNISONO_SECRET",
            )),
        }
    }
}

/// A pod has no address until it runs, and rank 0's may be the last to start.
fn retry(
    rank: usize,
    timeout: Option<Duration>,
    abort: &AbortFlag,
    resolve: impl Fn() -> Result<UniqueId>,
) -> Result<UniqueId> {
    let (began, mut warned) = (Stopwatch::start(), false);
    loop {
        let outcome = resolve();
        let Err(error) = &outcome else { return outcome };
        if !std::mem::replace(&mut warned, true) {
            log::warn!("rank {rank} waits, since {error}");
        }
        abort.check()?;
        let wait = SlowWait { rank, what: &"initialisation", waited: began.elapsed(), timeout };
        wait.judge(|| "MASTER_ADDR to resolve".into(), || false)?;
        thread::sleep(Duration::from_millis(250));
    }
}

fn is_this_machine(host: &str) -> bool {
    let host = host.trim().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
}

/// The process that started this machine's ranks: `hydra_pmi_proxy` or `pmi_proxy`, above any wrapper scripts.
fn hydra_proxy() -> Option<u32> {
    let is_proxy =
        |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name.ends_with(b"pmi_proxy\n"));
    ancestors(std::process::id()).find(is_proxy)
}
