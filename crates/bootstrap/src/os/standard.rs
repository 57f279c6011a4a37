//! Standard input, output and error, in whatever state the process inherited them.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::ptr::null_mut;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, Result, retry_on_intr, write};

/// Runs when the library is loaded, before it or a GPU's driver has opened anything.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = occupy_closed;

/// Opens `/dev/null` in the place of each that is closed, as the runtimes of Rust and Go do.
///
/// Shared memory or a socket would otherwise get that number, and the program's `printf` would write into it.
pub extern "C" fn occupy_closed() {
    let placeholder = || {
        open("/dev/null", OFlags::RDWR, Mode::empty())
            .or_else(|_| open("/", OFlags::RDONLY, Mode::empty()))
            .ok()
    };
    while let Some(lowest) = placeholder().filter(|lowest| lowest.as_raw_fd() <= libc::STDERR_FILENO) {
        let _ = lowest.into_raw_fd();
    }
}

/// Writes all of `bytes`, also to a descriptor that does not block.
///
/// A reader that has gone, or the limit on a file's size, is an error and not the signal that ends the process.
pub fn write_all(to: impl AsFd, bytes: &[u8]) -> Result<()> {
    let signals = |numbers: &[i32]| {
        let mut set = MaybeUninit::uninit();
        // SAFETY: the first call initialises the set.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            numbers.iter().for_each(|&number| _ = libc::sigaddset(set.as_mut_ptr(), number));
            set.assume_init()
        }
    };
    let mut earlier = signals(&[]);
    // SAFETY: both sets are valid, and the mask is this thread's own.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals(&[libc::SIGPIPE, libc::SIGXFSZ]), &mut earlier)
    };
    let outcome = write_each(to.as_fd(), bytes);
    let drawn = match outcome {
        Err(Errno::PIPE) => Some(libc::SIGPIPE),
        Err(Errno::FBIG) => Some(libc::SIGXFSZ),
        _ => None,
    };
    // SAFETY: as above, and a time of all zeros is valid.
    unsafe {
        drawn.inspect(|&drawn| _ = libc::sigtimedwait(&signals(&[drawn]), null_mut(), &std::mem::zeroed()));
        libc::pthread_sigmask(libc::SIG_SETMASK, &earlier, null_mut());
    }
    outcome
}

fn write_each(to: BorrowedFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| write(to, bytes)) {
            Err(Errno::AGAIN) => _ = retry_on_intr(|| poll(&mut [PollFd::new(&to, PollFlags::OUT)], None))?,
            Ok(0) => return Err(Errno::IO),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_full_pipe_that_does_not_block_is_waited_for() {
        let (mut reader, writer) = std::io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&writer, true).unwrap();
        let writer = std::thread::spawn(move || write_all(writer, &vec![7; 1 << 20]));
        assert_eq!(reader.read_to_end(&mut Vec::new()).unwrap(), 1 << 20);
        writer.join().unwrap().unwrap();
    }
}
