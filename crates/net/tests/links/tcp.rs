//! What is particular to the link over TCP.

use std::process::Command;

use unisono_testkit::run;

#[test]
fn it_does_all_that_a_link_must_under_encryption() {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    assert!(!run(tests.arg("link::").env("UNISONO_SECRET", "sesame")).contains(" 0 passed"));
}
