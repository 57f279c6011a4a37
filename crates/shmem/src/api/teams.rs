//! Teams, contexts and sessions, and the calls that order and complete.

use std::ffi::{c_int, c_long, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

use unisono::Result;
use unisono::shmem::raw::Span;

use super::{Context, Team, answer};
use crate::invalid;
use crate::job::HOST;

const NUM_CONTEXTS: c_long = 1;
const REFUSED: c_int = -1;

/// `shmem_team_config_t`.
#[repr(C)]
struct Config {
    contexts: c_int,
}

/// # Safety
/// The pointer is null or valid.
unsafe fn contexts(config: *const Config, mask: c_long) -> Result<usize> {
    if mask & NUM_CONTEXTS == 0 {
        return Ok(0);
    }
    // SAFETY: the caller's promise.
    let config =
        unsafe { config.as_ref() }.ok_or_else(|| invalid("the config is null, but its mask is not 0"))?;
    Ok(config.contexts.max(0) as usize)
}

fn number(value: Option<usize>) -> c_int {
    value.map_or(-1, |value| value as c_int)
}

export!(["shmem_team_my_pe"] (team: Team) -> c_int { Ok(number(team.get_if_valid()?.map(|team| team.number()))) });
export!(["shmem_team_n_pes"] (team: Team) -> c_int { Ok(number(team.get_if_valid()?.map(|team| team.span().size))) });

export!(["shmem_team_get_config"] (team: Team, mask: c_long, config: *mut Config) -> c_int {
    let Some(team) = team.get_if_valid()? else { return Ok(REFUSED) };
    if mask & NUM_CONTEXTS != 0 {
        answer(config, Config { contexts: team.contexts() as c_int })?;
    }
    Ok(0)
});

export!(["shmem_team_translate_pe"] (from: Team, pe: c_int, to: Team) -> c_int {
    let teams = from.get_if_valid()?.zip(to.get_if_valid()?);
    Ok(number(teams.and_then(|(from, to)| to.span().index_of(from.span().member(pe as usize)?))))
});

export!(["shmem_team_ptr"] (team: Team, address: usize, pe: c_int) -> usize {
    let Some(team) = team.get_if_valid()? else { return Ok(0) };
    Ok(team.member(pe as usize).map_or(0, |pe| team.pe().pointer(address, pe)))
});

export!(["shmem_team_split_strided"] (
    parent: Team, start: c_int, stride: c_int, size: c_int, config: *const Config, mask: c_long, child: *mut Team,
) -> c_int {
    answer(child, Team::INVALID)?;
    let (job, Some(parent)) = (HOST.get()?, parent.get_if_valid()?) else { return Ok(REFUSED) };
    let span = Span { start: start as usize, stride: stride as isize, size: size.max(0) as usize };
    let Some(team) = job.unless_refused(parent.split(span, contexts(config, mask)?))? else { return Ok(REFUSED) };
    answer(child, team.map_or(Team::INVALID, |team| Team(job.keep(team) + 1))).map(|()| 0)
});

export!(["shmem_team_split_2d"] (
    parent: Team, columns: c_int, row_config: *const Config, row_mask: c_long, row: *mut Team,
    column_config: *const Config, column_mask: c_long, column: *mut Team,
) -> c_int {
    answer(row, Team::INVALID).and(answer(column, Team::INVALID))?;
    let (job, Some(parent)) = (HOST.get()?, parent.get_if_valid()?) else { return Ok(REFUSED) };
    let contexts = [contexts(row_config, row_mask)?, contexts(column_config, column_mask)?];
    let Some(teams) = job.unless_refused(parent.split_grid(columns.max(0) as usize, contexts))? else {
        return Ok(REFUSED);
    };
    let [own_row, own_column] = teams.map(|team| Team(job.keep(team) + 1));
    answer(row, own_row).and(answer(column, own_column)).map(|()| 0)
});

export!(["shmem_team_destroy"] (team: Team) {
    if team == Team::INVALID { Ok(()) } else { HOST.get()?.destroy(team.slot()) }
});

/// # Safety
/// The pointer is null or valid.
unsafe fn create_context(team: Team, context: *mut Context) -> Result<c_int> {
    static SERIAL: AtomicUsize = AtomicUsize::new(1);
    let (handle, status) = match team.get_if_valid()? {
        Some(_) => (Context(SERIAL.fetch_add(1, Ordering::Relaxed) << Context::TEAM_BITS | team.0), 0),
        None => (Context::INVALID, REFUSED),
    };
    // SAFETY: the caller's promise.
    unsafe { answer(context, handle) }.map(|()| status)
}

export!(["shmem_ctx_create"] (_options: c_long, context: *mut Context) -> c_int { create_context(Team::WORLD, context) });

export!(["shmem_team_create_ctx"] (team: Team, _options: c_long, context: *mut Context) -> c_int {
    create_context(team, context)
});

export!(["shmem_ctx_get_team"] (context: Context, team: *mut Team) -> c_int {
    answer(team, context.team()).map(|()| if context == Context::INVALID { REFUSED } else { 0 })
});

// A session's hints are for batching, which calls to other machines get without them.
export!(["shmem_ctx_session_start"] (context: Context, _options: c_long, _config: *const c_void, _mask: c_long) {
    context.team().get_if_valid().map(drop)
});
export!(["shmem_ctx_session_stop"] (context: Context) { context.team().get_if_valid().map(drop) });

// One fence serves every context, and a context's quiet serves every target.
export!(["shmem_fence"] () { HOST.get()?.pe.fence() });
export!(["shmem_ctx_fence"] (_context: Context) { HOST.get()?.pe.fence() });
export!(["shmem_quiet"] () { Context::DEFAULT.quiet() });
export!(["shmem_ctx_quiet"] (context: Context) { context.quiet() });
export!(["shmem_pe_quiet"] (_pes: *const c_int, _count: usize) { Context::DEFAULT.quiet() });
export!(["shmem_ctx_pe_quiet"] (context: Context, _pes: *const c_int, _count: usize) { context.quiet() });
export!(["shmem_ctx_destroy"] (context: Context) { context.quiet() });
