//! A TCP socket that never blocks, notices a cut, and is not kept open by a forked child.

use std::io::{IoSlice, IoSliceMut};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};

use super::encryption::Cipher;
use crate::lock;
use crate::os::descriptors::SOCKET_FLAGS;
use crate::os::process;

/// How long one connection may get no answer, though the other machine can be reached.
const STUCK_AFTER: Duration = Duration::from_secs(120);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(2);
/// How long descriptors or memory may stay out before that is acted on.
pub(crate) const SHORTAGE_TIMEOUT: Duration = Duration::from_millis(250);

/// A bit for each descriptor that is such a socket. A child's copy would hide its parent's death from peers.
static OPEN: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

/// For a forked child. It is safe between `fork` and `exec`.
extern "C" fn close_inherited() {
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
    cipher: Option<Box<Mutex<Cipher>>>,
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

    pub(crate) fn peer_address(&self) -> Result<SocketAddr> {
        net::getpeername(self)?.ok_or(Errno::NOTCONN)?.try_into()
    }

    /// Whether there is something to read, or to accept.
    pub(crate) fn is_readable(&self) -> bool {
        self.has_unread() || poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Default::default())) != Ok(0)
    }

    /// Encrypts all that follows, if there is a cipher.
    pub(crate) fn encrypted(mut self, cipher: Option<Cipher>) -> Self {
        self.cipher = cipher.map(|cipher| Box::new(Mutex::new(cipher)));
        self
    }

    /// Gives 0 if nothing has arrived. The end of the stream is an error, and so is altered ciphertext.
    ///
    /// Read on while it [has unread bytes](Self::has_unread), since its descriptor does not show those.
    #[inline]
    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    /// Like [`read`](Self::read), into one buffer after the other.
    #[inline]
    pub fn read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let receive =
            |buffer: &mut [u8]| received(net::recv(self, buffer, RecvFlags::empty()).map(|got| got.0));
        match (&self.cipher, buffers) {
            (Some(cipher), buffers) => lock(cipher).read(buffers, receive),
            (None, [buffer]) => receive(buffer),
            (None, buffers) => {
                let got = net::recvmsg(self, buffers, &mut Default::default(), RecvFlags::empty());
                received(got.map(|got| got.bytes))
            }
        }
    }

    /// Whether a read would go on with bytes that have already been taken from the kernel.
    #[inline]
    pub fn has_unread(&self) -> bool {
        self.cipher.as_ref().is_some_and(|cipher| lock(cipher).has_unread())
    }

    /// Gives 0 if there is no room. The next write must go on with the bytes that this one has not taken.
    #[inline]
    pub fn write(&self, bytes: &[u8]) -> Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    /// Like [`write`](Self::write), from one slice after the other.
    #[inline]
    pub fn write_vectored(&self, slices: &[IoSlice<'_>]) -> Result<usize> {
        let send = |bytes: &[u8]| sent(net::send(self, bytes, SendFlags::NOSIGNAL));
        match (&self.cipher, slices) {
            (Some(cipher), _) => lock(cipher).write(slices, send),
            (None, [bytes]) => send(bytes),
            (None, _) => sent(net::sendmsg(self, slices, &mut Default::default(), SendFlags::NOSIGNAL)),
        }
    }

    /// Whether the other kernel holds all that was written. Closing before then can lose the rest.
    pub fn is_delivered(&self) -> bool {
        self.unacknowledged() == 0
    }

    /// How many of the bytes on the wire the other kernel does not hold yet.
    pub fn unacknowledged(&self) -> usize {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request stores one integer.
        let status = unsafe { libc::ioctl(self.fd.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) };
        if status == 0 { unacknowledged as usize } else { 0 }
    }

    /// Whether this connection alone has been silent for too long. A cut link is noticed sooner, by the session.
    ///
    /// The kernel's user timeout would also end a connection whose reader is merely late.
    pub fn is_cut(&self) -> bool {
        let info = self.info();
        info.tcpi_retransmits.max(info.tcpi_probes) >= 3
            && Duration::from_millis(info.tcpi_last_ack_recv.into()) > STUCK_AFTER
    }

    /// Whether the kernel waits for the answer to a probe, or to data that it has sent again.
    pub(crate) fn is_unanswered(&self) -> bool {
        let info = self.info();
        info.tcpi_retransmits.max(info.tcpi_probes) > 0
    }

    fn info(&self) -> libc::tcp_info {
        // SAFETY: the structure is made of integers, and is writable for `length` bytes.
        unsafe {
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
        }
    }

    fn open(address: SocketAddr) -> Result<Self> {
        let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None).map(Self::new)
    }

    pub(crate) fn new(fd: OwnedFd) -> Self {
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        process::count_forks();
        process::in_forked_children(&IS_REGISTERED, close_inherited);
        let socket = Self { fd: ManuallyDrop::new(fd), generation: process::generation(), cipher: None };
        socket.mark().map(|(word, bit)| word.fetch_or(bit, Relaxed));
        socket
    }

    /// A socket without these options still works.
    fn tuned(self) -> Self {
        let _ = sockopt::set_tcp_nodelay(&self, true);
        let _ = sockopt::set_tcp_keepidle(&self, KEEP_ALIVE_INTERVAL);
        let _ = sockopt::set_tcp_keepintvl(&self, KEEP_ALIVE_INTERVAL);
        let _ =
            sockopt::set_tcp_keepcnt(&self, (STUCK_AFTER.as_secs() / KEEP_ALIVE_INTERVAL.as_secs()) as u32);
        let _ = sockopt::set_socket_keepalive(&self, true);
        self
    }

    fn mark(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.fd.as_raw_fd() as usize;
        OPEN.get(number / 64).map(|word| (word, 1 << (number % 64)))
    }
}

#[inline]
fn received(outcome: Result<usize>) -> Result<usize> {
    if outcome == Ok(0) { Err(Errno::CONNRESET) } else { sent(outcome) }
}

#[inline]
fn sent(outcome: Result<usize>) -> Result<usize> {
    if matches!(outcome, Err(Errno::AGAIN | Errno::INTR)) { Ok(0) } else { outcome }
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
