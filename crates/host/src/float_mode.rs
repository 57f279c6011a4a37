//! Shields reductions from a caller that flushes subnormals to zero or rounds another way.

use register::{CONTROLS, DEFAULT, Register, read, write};
use unisono_numeric::Reduction;

/// Keeps the default mode until it is dropped. Only a caller in another mode pays for a change.
pub(crate) struct DefaultFloatMode {
    callers: Option<Register>,
}

impl DefaultFloatMode {
    /// Leaves the mode alone unless `reduction` combines floats.
    #[inline]
    pub fn enter(reduction: Option<Reduction>) -> Self {
        let combines_floats = reduction.is_some_and(|reduction| reduction.dtype.is_float());
        let callers = combines_floats.then(read).filter(|mode| mode & CONTROLS != DEFAULT);
        callers.inspect(|mode| write(mode & !CONTROLS | DEFAULT));
        Self { callers }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = self.callers {
            write(mode);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Register = u32;
    /// All of MXCSR but its exception flags.
    pub const CONTROLS: Register = 0xffc0;
    pub const DEFAULT: Register = 0x1f80;

    #[inline]
    pub fn read() -> Register {
        let mut mode = 0;
        // SAFETY: it writes four bytes, to `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn write(mode: Register) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller had.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Register = u64;
    /// All of FPCR.
    pub const CONTROLS: Register = !0;
    pub const DEFAULT: Register = 0;

    #[inline]
    pub fn read() -> Register {
        let mode;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn write(mode: Register) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller had.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags)) };
    }
}

/// Elsewhere the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Register = u32;
    pub const CONTROLS: Register = !0;
    pub const DEFAULT: Register = 0;

    pub fn read() -> Register {
        DEFAULT
    }

    pub fn write(_: Register) {}
}
