//! A TCP socket that never blocks, notices a cut, and is not kept open by a forked child.

use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};

use crate::os::descriptors::SOCKET_FLAGS;
use crate::process;

/// How long the other machine's kernel may say nothing. It answers for a stopped process, which is only late.
pub(crate) const CUT_AFTER: Duration = Duration::from_secs(14);
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// How long descriptors or memory may stay out before that is acted on.
pub(crate) const SHORTAGE_PATIENCE: Duration = Duration::from_millis(250);

/// A bit for each descriptor that is such a socket. A child's copy would hide its parent's death from peers.
static OPEN: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

/// For a forked child. It is safe between `fork` and `exec`.
pub(crate) fn close_inherited() {
    for (index, word) in OPEN.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the descriptor is a `Socket`'s, which a child neither uses nor closes again.
            unsafe { libc::close(index as i32 * 64 + bit) };
        }
    }
}

pub(crate) fn is_shortage(cause: Errno) -> bool {
    matches!(cause, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)
}

pub struct Socket {
    fd: ManuallyDrop<OwnedFd>,
    generation: u64,
}

impl Socket {
    /// Takes an address without listening yet. Port 0 takes one that no socket has.
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let socket = Self::open(address)?;
        sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
        net::bind(&socket, &address).map(|()| socket)
    }

    /// Starts or stops listening. A socket that was bound to a stated port keeps it in between.
    pub fn set_listening(&self, listens: bool) -> Result<()> {
        match listens {
            _ if self.generation != process::generation() => Err(Errno::BADF),
            true => net::listen(self, 4096),
            false => net::shutdown(self, net::Shutdown::Read),
        }
    }

    /// Begins to connect. The outcome shows when the socket is first read.
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let socket = Self::open(address)?.tuned();
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
            Err(cause) => Err(cause),
        }
    }

    pub fn accept(&self) -> Result<Self> {
        net::accept_with(self, SOCKET_FLAGS).map(|fd| Self::new(fd).tuned())
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        net::getsockname(self)?.try_into()
    }

    pub fn is_connected(&self) -> bool {
        net::getpeername(self).is_ok()
    }

    /// Gives 0 if nothing has arrived. The end of the stream is an error.
    #[inline]
    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        match net::recv(self, buffer, RecvFlags::empty()) {
            Ok((0, _)) => Err(Errno::CONNRESET),
            Ok((bytes, _)) => Ok(bytes),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(cause) => Err(cause),
        }
    }

    /// Gives 0 if there is no room.
    #[inline]
    pub fn write(&self, bytes: &[u8]) -> Result<usize> {
        match net::send(self, bytes, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            outcome => outcome,
        }
    }

    /// Whether the other kernel holds all that was written. Closing before then can lose the rest.
    pub fn is_delivered(&self) -> bool {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request stores one integer.
        let status = unsafe { libc::ioctl(self.fd.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) };
        status != 0 || unacknowledged == 0
    }

    /// Whether written data has long gone unanswered. Keep-alive probes cover only an idle connection, and the
    /// kernel's user timeout would also end one whose reader is merely late.
    pub fn is_cut(&self) -> bool {
        // SAFETY: the structure is made of integers, and is writable for `length` bytes.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let mut length = size_of_val(&info) as libc::socklen_t;
            libc::getsockopt(
                self.fd.as_raw_fd(),
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut length,
            );
            info
        };
        info.tcpi_retransmits.max(info.tcpi_probes) >= 3
            && Duration::from_millis(info.tcpi_last_ack_recv.into()) > CUT_AFTER
    }

    fn open(address: SocketAddr) -> Result<Self> {
        let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None).map(Self::new)
    }

    pub(crate) fn new(fd: OwnedFd) -> Self {
        // This installs the fork handler.
        process::current();
        let socket = Self { fd: ManuallyDrop::new(fd), generation: process::generation() };
        socket.mark().map(|(word, bit)| word.fetch_or(bit, Relaxed));
        socket
    }

    /// A socket without these options still works.
    fn tuned(self) -> Self {
        let _ = sockopt::set_tcp_nodelay(&self, true);
        let _ = sockopt::set_tcp_keepidle(&self, 2 * PROBE_INTERVAL);
        let _ = sockopt::set_tcp_keepintvl(&self, PROBE_INTERVAL);
        let _ = sockopt::set_tcp_keepcnt(&self, (CUT_AFTER.as_secs() / PROBE_INTERVAL.as_secs() - 2) as u32);
        let _ = sockopt::set_socket_keepalive(&self, true);
        self
    }

    fn mark(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.fd.as_raw_fd() as usize;
        OPEN.get(number / 64).map(|word| (word, 1 << (number % 64)))
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.generation == process::generation() {
            self.mark().map(|(word, bit)| word.fetch_and(!bit, Relaxed));
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}
