//! Lets a front end act on a thread that has been waiting for some time, as Python must to run signal handlers.

use std::sync::OnceLock;

static HOOK: OnceLock<fn()> = OnceLock::new();

/// Has every slow wait call `hook` between its naps. It can end the wait by raising the abort flag. The first stays.
pub fn set_hook(hook: fn()) {
    let _ = HOOK.set(hook);
}

/// A wait calls it before it looks at its abort flag.
pub fn allow() {
    HOOK.get().inspect(|hook| hook());
}
