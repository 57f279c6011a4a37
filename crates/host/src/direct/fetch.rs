//! Has the kernel copy from a peer's plain buffer, which saves the copy into a slot.
//!
//! Nothing is ever written this way: a late write could land in memory that a failed peer has freed.

use std::io;

use unisono_bootstrap::{Error, Result, Session};

pub(crate) struct Fetcher {
    /// By rank.
    pids: Box<[libc::pid_t]>,
}

impl Fetcher {
    /// `None` on every rank unless each may read all others, which containers and Yama often forbid. A control
    /// call.
    pub fn probe(session: &Session) -> Result<Option<Self>> {
        let members = session.members();
        let fetcher = Self { pids: members.iter().map(|member| member.pid as libc::pid_t).collect() };
        // In another namespace a process id names some other process, which will not hold this value.
        let mut token = [0; 16];
        rustix::rand::getrandom(&mut token, rustix::rand::GetRandomFlags::empty())
            .map_err(|cause| Error::system("making a token to probe peers with", cause))?;
        let offers =
            session.all_gather("fetch tokens", &(token.as_ptr().expose_provenance() as u64, token))?;
        let reads_all = offers.iter().enumerate().all(|(rank, &(address, expected))| {
            let mut found = [0; 16];
            // SAFETY: `found` has room for the bytes.
            let outcome =
                unsafe { fetcher.read(rank, address as *const u8, found.as_mut_ptr(), found.len()) };
            outcome.is_ok() && found == expected
        });
        let answers = session.all_gather("fetch results", &reads_all)?;
        std::hint::black_box(&token);
        Ok((!answers.contains(&false)).then_some(fetcher))
    }

    /// Copies from an address in the process of `rank`.
    ///
    /// # Safety
    /// `to` must be writable for `bytes`.
    pub unsafe fn read(&self, rank: usize, from: *const u8, to: *mut u8, bytes: usize) -> io::Result<()> {
        let local = libc::iovec { iov_base: to.cast(), iov_len: bytes };
        let remote = libc::iovec { iov_base: from.cast_mut().cast(), iov_len: bytes };
        // SAFETY: the kernel checks the remote range, and the caller vouches for the local one.
        match unsafe { libc::process_vm_readv(self.pids[rank], &local, 1, &remote, 1, 0) } {
            ..0 => Err(io::Error::last_os_error()),
            read if read as usize == bytes => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    }
}
