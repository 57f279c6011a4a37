//! Collectives, on teams and on the deprecated active sets.

use std::ffi::{c_int, c_long};
use std::sync::Arc;

use unisono::shmem::raw::{self, Prefix, Span};
use unisono::{Op, Result};

use super::Team;
use super::transfers::blocks;
use crate::invalid;
use crate::job::HOST;
use crate::types::{self, Reduced};

/// The status of a collective on a team: not 0 for the invalid one.
#[inline(never)]
fn on_team(team: Team, call: &dyn Fn(&raw::Team) -> Result<()>) -> Result<c_int> {
    team.get_if_valid()?.map_or(Ok(-1), |team| call(&team).map(|()| 0))
}

fn active_set(start: c_int, log_stride: c_int, size: c_int) -> Result<Arc<raw::Team>> {
    let stride = if size == 1 { Some(1) } else { 1i32.checked_shl(log_stride as u32) };
    let stride =
        stride.ok_or_else(|| invalid(format!("logPE_stride is {log_stride}, which is out of range")))?;
    HOST.get()?.active_set(Span {
        start: start as usize,
        stride: stride as isize,
        size: size.max(0) as usize,
    })
}

export!(["shmem_barrier_all"] () {
    crate::mpi::check_launcher()?;
    HOST.get()?.world.barrier()
});
export!(["shmem_sync_all"] () { HOST.get()?.world.sync() });
export!(["shmem_team_sync"] (team: Team) -> c_int { on_team(team, &raw::Team::sync) });

macro_rules! export_for_teams {
    ([$($part:expr),+] ($($argument:ident: $type:ty),*), |$team:ident| $body:expr) => {
        export!(["shmem_", $($part),+] (team: Team, $($argument: $type),*) -> c_int { on_team(team, &|$team| $body) });
    };
}

/// The work arrays come last, and are not needed.
macro_rules! export_for_sets {
    ([$($part:expr),+] ($($argument:ident: $type:ty),*), |$team:ident| $body:expr) => {
        export!(["shmem_", $($part),+] ($($argument: $type,)* start: c_int, log_stride: c_int, size: c_int, _work: *mut c_long) {
            let $team = &*active_set(start, log_stride, size)?;
            $body
        });
    };
}

export_for_sets!(["barrier"](), |team| team.barrier());
export_for_sets!(["sync"](), |team| team.sync());

macro_rules! moving {
    ($export:ident, $size:expr, $before:expr, $after:expr, writes_root: $writes_root:literal) => {
        $export!([$before, "broadcast", $after] (to: *mut u8, from: *const u8, count: usize, root: c_int), |team| {
            let to = if $writes_root || root as usize != team.number() { to } else { from.cast_mut() };
            team.broadcast(to, from, count.saturating_mul($size), root as usize)
        });
        $export!([$before, "collect", $after] (to: *mut u8, from: *const u8, count: usize), |team| {
            team.collect(to, from, count.saturating_mul($size), usize::MAX).map(drop)
        });
        $export!([$before, "fcollect", $after] (to: *mut u8, from: *const u8, count: usize), |team| {
            team.gather(to, from, count.saturating_mul($size))
        });
        $export!([$before, "alltoall", $after] (to: *mut u8, from: *const u8, count: usize), |team| {
            team.all_to_all(to, from, count.saturating_mul($size))
        });
        $export!(
            [$before, "alltoalls", $after] (to: *mut u8, from: *const u8, to_stride: isize, from_stride: isize, count: usize),
            |team| team.all_to_all_strided(to, from, blocks($size, [to_stride, from_stride], 1, count))
        );
    };
}

macro_rules! typed {
    ($name:ident) => {
        moving!(export_for_teams, size_of::<types::$name>(), concat!(stringify!($name), "_"), "", writes_root: true);
    };
}

macro_rules! sized {
    ($bits:literal) => {
        moving!(export_for_sets, $bits / 8, "", $bits, writes_root: false);
    };
}

types_standard!(typed);
types_old_sized!(sized);
moving!(export_for_teams, 1, "", "mem", writes_root: true);

macro_rules! reductions {
    ($name:ident: $($label:literal $op:ident),*) => {$(
        export_for_teams!(
            [stringify!($name), "_", $label, "_reduce"] (to: *mut types::$name, from: *const types::$name, count: usize),
            |team| Reduced::reduce(team, to, from, count, Op::$op)
        );
    )*};
}

macro_rules! old_reductions {
    ($name:ident: $($label:literal $op:ident),*) => {$(
        export_for_sets!(
            [stringify!($name), "_", $label, "_to_all"] (to: *mut types::$name, from: *const types::$name, count: c_int),
            |team| Reduced::reduce(team, to, from, natural(count)?, Op::$op)
        );
    )*};
}

macro_rules! scans {
    ($name:ident: $($label:literal $prefix:ident),*) => {$(
        export_for_teams!(
            [stringify!($name), "_sum_", $label] (to: *mut types::$name, from: *const types::$name, count: usize),
            |team| scan(team, to, from, count, Prefix::$prefix)
        );
    )*};
}

fn natural(count: c_int) -> Result<usize> {
    count.try_into().map_err(|_| invalid(format!("the count {count} is negative")))
}

/// # Safety
/// Both buffers hold `count` elements.
unsafe fn scan<T: Reduced>(
    team: &raw::Team,
    to: *mut T,
    from: *const T,
    count: usize,
    prefix: Prefix,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { team.fold(to, from, count, prefix, |left, right| left.combine(right, Op::Sum)) }
}

types_mask!(reductions: "and" And, "or" Or, "xor" Xor);
types_standard!(reductions: "max" Max, "min" Min);
types_summed!(reductions: "sum" Sum, "prod" Product);
types_summed!(scans: "inscan" Inclusive, "exscan" Exclusive);
types_old_mask!(old_reductions: "and" And, "or" Or, "xor" Xor);
types_old_number!(old_reductions: "max" Max, "min" Min);
types_old_summed!(old_reductions: "sum" Sum, "prod" Product);
