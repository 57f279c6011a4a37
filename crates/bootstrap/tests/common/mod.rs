//! What the tests with threads and the tests with processes share.

use std::time::{Duration, Instant};

use unisono_bootstrap::{Error, ErrorKind, Join, Session, SharedMemory, UniqueId};

/// Long enough for a loaded machine; no test should come near it.
pub const DEADLINE: Duration = Duration::from_secs(60);

pub fn request(id: UniqueId, rank: usize, ranks: usize) -> Join {
    Join { timeout: Some(DEADLINE), ..Join::new(id, rank, ranks) }
}

pub fn eventually(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < DEADLINE, "the condition never came true");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Waits for the abort flag without making any call.
pub fn await_abort_flag(session: &Session) -> Error {
    eventually(|| session.abort_flag().is_raised());
    session.abort_flag().check().unwrap_err()
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, rank: Option<usize>, words: &[&str]) {
    assert_eq!((error.kind(), error.rank()), (kind, rank), "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error} lacks one of {words:?}");
}

/// Makes each control call and checks what it gives. Every rank but rank 1 offers a descriptor.
pub fn exercise(session: &Session) {
    let (rank, ranks) = (session.rank(), session.ranks());
    let common = session.common_memory("common", ranks).unwrap();
    let own = SharedMemory::create(1).unwrap();
    // SAFETY: both bytes are in bounds, and nobody reads them before the next control call.
    unsafe {
        common.address().add(rank).write(rank as u8);
        own.address().write(rank as u8);
    }
    assert_eq!(session.all_gather("ranks", &rank).unwrap(), Vec::from_iter(0..ranks));
    // SAFETY: the segment is `ranks` bytes long, and all writes came before the gather.
    let written = unsafe { std::slice::from_raw_parts(common.address(), ranks) };
    let expected = (0..ranks).map(|peer| if session.is_near(peer) { peer as u8 } else { 0 });
    assert!(written.iter().copied().eq(expected));

    let mut seen = 0;
    let each = |peer, value, fd: Option<_>| {
        assert_eq!((peer, value, fd.is_some()), (seen, seen, peer != 1 && session.is_near(peer)));
        if let Some(fd) = fd {
            let mut byte = [0];
            std::os::unix::fs::FileExt::read_exact_at(&std::fs::File::from(fd), &mut byte, 0).unwrap();
            assert_eq!(byte, [peer as u8]);
        }
        seen += 1;
        Ok(())
    };
    session.share("own", &rank, own.fd().filter(|_| rank != 1), each).unwrap();
    assert_eq!(seen, ranks);
}
