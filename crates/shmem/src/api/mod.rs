//! OpenSHMEM's entry points, and the handles that they take.

mod atomics;
mod collectives;
mod locks;
mod memory;
mod setup;
mod teams;
mod transfers;
mod waits;

use std::ffi::c_int;
use std::sync::Arc;

use unisono::Result;
use unisono::shmem::raw::{self, Pe, Route};

use crate::job::HOST;
pub use memory::allocate;

/// `shmem_team_t`: one more than the team's slot, or 0 for the invalid team.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Team(usize);

impl Team {
    const INVALID: Self = Self(0);
    const WORLD: Self = Self(1);

    fn slot(self) -> usize {
        self.0.wrapping_sub(1)
    }

    fn get(self) -> Result<Arc<raw::Team>> {
        HOST.get()?.team(self.slot())
    }

    /// `None` for the invalid team, which some calls take.
    fn get_if_valid(self) -> Result<Option<Arc<raw::Team>>> {
        HOST.get()?;
        (self != Self::INVALID).then(|| self.get()).transpose()
    }
}

/// `shmem_ctx_t`: its team's handle, under a serial number that makes it differ from other contexts.
///
/// A context has no state but its calls that are not complete, so any number may exist.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Context(usize);

impl Context {
    const INVALID: Self = Self(0);
    pub const DEFAULT: Self = Self(Team::WORLD.0);
    const TEAM_BITS: u32 = 16;

    /// As the runtime knows it, to which the default one is 0.
    #[inline]
    fn number(self) -> usize {
        self.0.wrapping_sub(Self::DEFAULT.0)
    }

    fn quiet(self) -> Result<()> {
        HOST.get()?.pe.quiet_context(self.number())
    }

    #[inline]
    fn team(self) -> Team {
        Team(self.0 % (1 << Self::TEAM_BITS))
    }
}

/// A PE, as a context numbers it.
#[derive(Clone, Copy)]
pub struct Target {
    pub context: Context,
    pub pe: c_int,
}

impl Target {
    /// The PE, in the default context.
    fn of(pe: c_int) -> Self {
        Self { context: Context::DEFAULT, pe }
    }

    /// The calling PE, and the route of a blocking call to the target.
    #[inline]
    fn resolve(self) -> Result<(&'static Pe, Route)> {
        let (own, team, pe) = (&*HOST.get()?.pe, self.context.team(), self.pe as usize);
        let pe = if team == Team::WORLD { pe } else { team.get()?.member(pe)? };
        Ok((own, Route { context: self.context.number(), ..pe.into() }))
    }
}

/// Writes a result through a pointer of the program's.
///
/// # Safety
/// The pointer is null or valid.
unsafe fn answer<T>(place: *mut T, value: T) -> Result<()> {
    if place.is_null() {
        return Err(crate::invalid("a pointer for a result is null"));
    }
    // SAFETY: the caller's promise.
    unsafe { place.write(value) };
    Ok(())
}
