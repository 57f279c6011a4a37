//! A process's claim to a rank, under an id that two jobs could share because it follows from an address.
//!
//! A join cannot tell one job from halves of two, except by meeting a rank twice. So the claimant first waits for a
//! rival, and if one comes both fail: what is left of the two jobs then lacks that rank, and cannot mix either.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fs, iter};

use rustix::io::Errno;
use rustix::net;

use crate::health::timeout::POLL_INTERVAL;
use crate::os::descriptors::SOCKET_FLAGS;
use crate::os::unix::{abstract_address, credentials, readable, socket};
use crate::{AbortFlag, Error, ErrorKind, Result, UniqueId, warn};

/// How long a rival has to show itself.
const WAIT: Duration = Duration::from_secs(1);
/// The same while a process runs that looks like one. It may be a helper of this rank's, and never come.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// While this is held, another process that claims the rank finds it contested.
pub struct Claim {
    /// The id to join under. If the rank is contested, that join fails, for all who are in it.
    pub id: UniqueId,
    /// `None` if another process has the socket, or has contested it.
    listener: Option<OwnedFd>,
    rank: usize,
}

impl Claim {
    /// Claims `rank` among this user's processes on this machine.
    pub fn take(id: UniqueId, rank: usize) -> Result<Self> {
        let address = abstract_address(id.with_current_key().digest("unisono claim", &rank.to_le_bytes()))?;
        let socket = socket()?;
        match net::bind(&socket, &address).and_then(|()| net::listen(&socket, 1024)) {
            Ok(()) => return Ok(Self { id, listener: Some(socket), rank }),
            Err(Errno::ADDRINUSE) => {}
            Err(cause) => return Err(Error::system("claiming a rank", cause)),
        }
        // Connecting tells the holder. One that has bound the socket a moment ago may not listen yet.
        let connect =
            |_| net::connect(&socket, &address).inspect_err(|_| std::thread::sleep(POLL_INTERVAL)).is_ok();
        let is_connected = (0..3).any(connect);
        // A dead holder's socket lives on in the children that it has forked.
        let lives = |&pid: &u32| pid == 0 || !matches!(fs::exists(format!("/proc/{pid}")), Ok(false));
        let mut claim = Self { id, listener: None, rank };
        if let Some(pid) = rival(&socket).filter(|pid| is_connected && lives(pid)) {
            claim.contest(pid);
        }
        Ok(claim)
    }

    /// Gives a rival time to come, and more to a process that runs the same program with the same `variables`.
    pub fn await_rivals(&mut self, variables: &[&str], abort_flag: Option<&AbortFlag>) -> Result<()> {
        let (began, mut next_look) = (Instant::now(), WAIT);
        while let Some(listener) = &self.listener {
            readable([listener.as_fd()], POLL_INTERVAL)?;
            let is_due = began.elapsed() > next_look;
            let twin = (is_due && next_look < LONGEST_WAIT).then(|| find_twin(variables)).flatten();
            if let Some(twin) = twin.filter(|_| next_look == 3 * WAIT) {
                warn!(
                    "rank {} waits up to {LONGEST_WAIT:?} to see whether process {twin}, which has the same \
                     variables, is a rank of another job",
                    self.rank
                );
            }
            next_look += if is_due { WAIT } else { Duration::ZERO };
            // After the look, which misses a rival that has just come and ended.
            let mut callers = iter::from_fn(|| net::accept_with(listener, SOCKET_FLAGS).ok());
            match callers.find_map(|caller| rival(&caller)) {
                Some(pid) => self.contest(pid),
                None if is_due && twin.is_none() => break,
                None => abort_flag.map_or(Ok(()), AbortFlag::check)?,
            }
        }
        Ok(())
    }

    /// Whether this process has the rank to itself.
    pub fn is_held(&self) -> bool {
        self.listener.is_some()
    }

    fn contest(&mut self, rival: u32) {
        warn!("process {rival} claims to be rank {} of this job too", self.rank);
        (self.id, self.listener) = (self.id.contested(), None);
    }
}

/// The error of a join under a contested id, by the rank described as `who`.
pub(crate) fn conflict(rank: usize, who: &str) -> Error {
    let message = format!(
        "{who} has the address and the rank of another process on its machine, and nothing tells their jobs apart; \
         give each job its own port or its own UNISONO_SECRET, and each of its ranks its own number"
    );
    Error::new(ErrorKind::InvalidUsage, message).blaming(rank)
}

/// The process at the other end, if it is this user's and no relative. One in another namespace is 0.
fn rival(socket: &OwnedFd) -> Option<u32> {
    let peer = credentials(socket).filter(|peer| peer.uid == rustix::process::geteuid().as_raw())?;
    Some(peer.pid as u32).filter(|&pid| !is_relative(pid))
}

/// A process's parent, that one's parent, and so on, as far as they can be seen.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| {
        let status = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into_owned();
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
            .filter(|&pid| pid != 0)
    };
    iter::successors(parent(&pid), parent)
}

/// A rank's wrapper scripts and workers have its variables too.
fn is_relative(pid: u32) -> bool {
    let own = std::process::id();
    pid == own
        || ancestors(own).any(|ancestor| ancestor == pid)
        || ancestors(pid).any(|ancestor| ancestor == own)
}

fn find_twin(variables: &[&str]) -> Option<u32> {
    variables.first()?;
    let program = fs::read_link("/proc/self/exe").ok();
    let is_twin = |pid: u32| {
        let has_same_variables = |environment: Vec<u8>| {
            let environment = String::from_utf8_lossy(&environment);
            let value = |name: &str| {
                environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
            };
            variables.iter().all(|name| value(name) == std::env::var(name).ok().as_deref())
        };
        fs::read_link(format!("/proc/{pid}/exe")).ok() == program
            && fs::read(format!("/proc/{pid}/environ")).is_ok_and(has_same_variables)
            && !is_relative(pid)
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(|&pid| is_twin(pid))
}
