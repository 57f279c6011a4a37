//! Waits and assertions that the tests share.

use std::time::{Duration, Instant};

use unisono_bootstrap::{Error, ErrorKind};

/// Long enough for a loaded machine; no test should come near it.
pub const DEADLINE: Duration = Duration::from_secs(60);

pub fn eventually(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < DEADLINE, "the condition never came true");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, rank: Option<usize>, words: &[&str]) {
    assert_eq!((error.kind(), error.rank()), (kind, rank), "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error} lacks one of {words:?}");
}
