//! Has the launcher carry rank 0's id to the other ranks, once for each process.
//!
//! That takes calls which cannot be interrupted, so a thread makes them, and callers wait for it within their deadline.

use std::fmt;
use std::sync::{Once, OnceLock};
use std::thread;
use std::time::Duration;

use super::variables::{Variables, number};
use super::{pmix, torch_store};
use crate::{AbortFlag, Error, Result, SlowWait, Stopwatch, UniqueId};

const POLL: Duration = Duration::from_millis(2);

#[derive(Clone, Debug, PartialEq)]
pub enum Carrier {
    /// The key-value store that torchrun's agent keeps at this host and port.
    TorchStore(String, u16),
    Pmix,
}

impl Carrier {
    pub fn find(rank: usize, variable: Variables) -> Result<Option<Self>> {
        if variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text == "True")
            && let Some((host, port)) = variable("MASTER_ADDR").zip(variable("MASTER_PORT"))
        {
            return Ok(Some(Self::TorchStore(host.trim().to_owned(), number("MASTER_PORT", &port)?)));
        }
        Ok(variable("PMIX_RANK").filter(|text| text.trim().parse() == Ok(rank)).map(|_| Self::Pmix))
    }

    pub fn id(
        &self,
        rank: usize,
        ranks: usize,
        timeout: Option<Duration>,
        abort: &AbortFlag,
    ) -> Result<UniqueId> {
        static STARTED: Once = Once::new();
        static ID: OnceLock<Result<UniqueId>> = OnceLock::new();

        STARTED.call_once(|| {
            let carrier = self.clone();
            let carry = move || _ = ID.set(carrier.carry(rank, ranks));
            if let Err(cause) = thread::Builder::new().name("unisono-launch".into()).spawn(carry) {
                let _ = ID.set(Err(Error::system("starting a thread", cause)));
            }
        });
        let (began, mut warned) = (Stopwatch::start(), false);
        loop {
            if let Some(id) = ID.get() {
                return id.clone();
            }
            abort.check()?;
            let wait = SlowWait { rank, what: self, waited: began.elapsed(), timeout };
            wait.judge(|| "the other ranks".into(), || !std::mem::replace(&mut warned, true))?;
            thread::sleep(POLL);
        }
    }

    fn carry(&self, rank: usize, ranks: usize) -> Result<UniqueId> {
        let own = (rank == 0).then(UniqueId::new).transpose()?;
        let passed = match self {
            Self::TorchStore(host, port) => torch_store::pass(host, *port, own, ranks),
            Self::Pmix => pmix::pass(own),
        };
        passed
            .map_err(|cause| Error::system(&format!("passing the unique id through {self}"), cause))?
            .parse()
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TorchStore(host, port) => write!(formatter, "torchrun's store ({host}, port {port})"),
            Self::Pmix => formatter.write_str("the launcher's PMIx"),
        }
    }
}
