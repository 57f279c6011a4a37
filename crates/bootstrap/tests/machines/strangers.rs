//! What a job does about those who come to its port without its secret.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use unisono_bootstrap::{Error, ErrorKind, Join, Session, UniqueId};

use crate::common::{DEADLINE, assert_error, eventually, exercise};
use crate::{on_threads, request};

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[test]
fn junk_silence_and_a_flood_get_nothing_and_hold_up_nobody() {
    let port = free_port();
    let id = UniqueId::at("the job", "127.0.0.1", port).unwrap().with_key("key".parse().unwrap());
    let (connect, is_over) = (|| TcpStream::connect(("127.0.0.1", port)), AtomicBool::new(false));
    let well_begun = [&b"unisono\0"[..], &[7; 82]].concat();
    std::thread::scope(|scope| {
        let root = scope.spawn(|| exercise(&Session::join(request(id, 0, "ab")).unwrap()));
        eventually(|| connect().is_ok());
        let _silent: Vec<_> = (0..300).map(|_| connect().unwrap()).collect();
        for (junk, refusal) in [(&b"GET / HTTP/1.1\r\n\r\n"[..], 0), (&well_begun, 33)] {
            let (mut stranger, mut received) = (connect().unwrap(), Vec::new());
            stranger.set_read_timeout(Some(DEADLINE)).unwrap();
            stranger.write_all(junk).unwrap();
            stranger.read_to_end(&mut received).unwrap();
            assert_eq!(received[16..], vec![0; refusal], "only the challenge says anything");
        }
        scope.spawn(|| {
            for _ in (0..5000).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                let _ = connect().and_then(|mut stranger| stranger.write_all(&well_begun));
            }
        });
        exercise(&Session::join(request(id, 1, "ab")).unwrap());
        is_over.store(true, Ordering::Relaxed);
        root.join().unwrap();
    });
}

#[test]
fn a_rank_of_another_job_is_kept_out_and_told_where_it_called() {
    let port = free_port();
    let id = |name| UniqueId::at(name, "127.0.0.1", port).unwrap().with_key("key".parse().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| exercise(&Session::join(request(id("one job"), 0, "ab")).unwrap()));
        let timeout = Some(Duration::from_secs(1));
        let error = Session::join(Join { timeout, ..request(id("another job"), 1, "ab") }).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.to_string().contains(&format!("127.0.0.1:{port}")), "{error}");
        exercise(&Session::join(request(id("one job"), 1, "ab")).unwrap());
    });
}

#[test]
fn a_stated_id_needs_a_key_to_span_machines() {
    let id = UniqueId::at("the job", "127.0.0.1", free_port()).unwrap();
    for error in on_threads(2, |_, rank| Session::join(request(id, rank, "ab")).unwrap_err()) {
        assert_error(&error, ErrorKind::InvalidUsage, None, &["without UNISONO_SECRET"]);
    }
}

#[test]
fn a_wrong_key_fails_only_the_rank_that_brings_it_and_the_port_closes_after_the_join() {
    let port = free_port();
    let plain = UniqueId::at("the job", "127.0.0.1", port).unwrap();
    let id = |key: &str| plain.with_key(key.parse().unwrap());
    std::thread::scope(|scope| {
        let root = scope.spawn(|| Session::join(request(id("right"), 0, "ab")).unwrap());
        for wrong in [plain, id("wrong")] {
            let error = Session::join(request(wrong, 1, "ab")).unwrap_err();
            assert_error(
                &error,
                ErrorKind::InvalidUsage,
                None,
                &["rank 1", "key for encryption differs", "UNISONO_SECRET"],
            );
        }
        let _sessions = (Session::join(request(id("right"), 1, "ab")).unwrap(), root.join().unwrap());
        assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
    });
}

/// Passes on what `from` sends, with one bit flipped at `altered`, and gives all of it.
fn relay(mut from: &TcpStream, mut to: &TcpStream, altered: Option<usize>) -> Vec<u8> {
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while from.read_exact(&mut byte).is_ok()
        && to.write_all(&[byte[0] ^ u8::from(altered == Some(seen.len()))]).is_ok()
    {
        seen.extend(byte);
    }
    let _ = to.shutdown(Shutdown::Both);
    seen
}

#[test]
fn under_a_key_nothing_is_readable_and_an_altered_byte_ends_the_connection() {
    for altered in [None, Some(160)] {
        let (port, tap) = (free_port(), TcpListener::bind("127.0.0.1:0").unwrap());
        let ranks = [(0, port), (1, tap.local_addr().unwrap().port())].map(|(rank, port)| {
            let id = UniqueId::at(&format!("tapped {altered:?}"), "127.0.0.1", port).unwrap();
            request(id.with_key("key".parse().unwrap()), rank, "ab")
        });
        let abort_flags = ranks.each_ref().map(|join| join.abort_flag.clone());
        let ranks =
            ranks.map(|join| std::thread::spawn(|| Session::join(join).map(|session| exercise(&session))));
        eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
        let (caller, root) = (tap.accept().unwrap().0, TcpStream::connect(("127.0.0.1", port)).unwrap());
        let [said, answered] = std::thread::scope(|scope| {
            let back = scope.spawn(|| relay(&root, &caller, None));
            [relay(&caller, &root, altered), back.join().unwrap()]
        });
        let is_text = |bytes: &[u8]| bytes.iter().all(u8::is_ascii);
        assert!(!said.windows(48).chain(answered.windows(48)).any(is_text), "{}", said.escape_ascii());
        // The root's side of the handshake has 97 bytes.
        assert_eq!(answered.len() > 97, altered.is_none());
        if altered.is_some() {
            abort_flags
                .iter()
                .for_each(|flag| flag.raise(Error::new(ErrorKind::Aborted, "the test is over")));
        }
        assert_eq!(ranks.map(|rank| rank.join().unwrap().is_ok()), [altered.is_none(); 2]);
    }
}
