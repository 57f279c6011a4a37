// What a kernel knows of a team, and how its members meet.
#pragma once

#include "unisono/shmem/links.h"

namespace unisono::shmem::detail {

UNISONO_DEVICE u64 team_state(const Pe& pe, Team team) {
  return pe.heap + kHeader_teams + team * sizeof(TeamState);
}

// Its size is 0 if this PE is not in such a team.
UNISONO_DEVICE Members members_of(const Pe& pe, Team team) {
  if (team == kWorld) return {0, 1, i32(pe.count), i32(pe.number)};
  if (u32(team) >= kMostTeams) return {};
  return copy_bits<Members>(arch::load<Vector>(team_state(pe, team) + kTeamState_members));
}

// Every member tells every other that it has arrived, with one thread for each, so a meeting takes one hop.
//
// The counts live in the heap, so graphs replay. Each team has its own, and makes one collective at a time.
template <Scope kScope>
UNISONO_DEVICE bool meet(const Pe& pe, Team team, const Members& members) {
  using Threads = Group<kScope>;
  const u64 state = team_state(pe, team);
  Threads::sync();
  u64 round = 0;
  UNISONO_NO_UNROLL
  for (i32 member = Threads::lane(); member < members.size; member += Threads::lanes()) {
    if (member == members.own) continue;
    const u64 announced = state + kTeamState_announced + 8 * member;
    round = arch::load_relaxed(announced) + 1;
    signal(pe, Atomic::kSet, state + kTeamState_heard + 8 * members.own, round,
           world_number(members, member));
    arch::store_relaxed(announced, round);
  }
  bool has_met = true;
  UNISONO_NO_UNROLL
  for (i32 member = Threads::lane(); member < members.size && has_met; member += Threads::lanes()) {
    if (member == members.own) continue;
    has_met = await_count(pe, state + kTeamState_heard + 8 * member, round, world_number(members, member));
  }
  return Threads::all(has_met);
}

// Under IPC the meeting's releases complete the puts.
template <Scope kScope>
UNISONO_DEVICE bool barrier(const Pe& pe, Team team, const Members& members) {
  if (is_offloaded(pe)) {
    Group<kScope>::sync();
    if (Group<kScope>::leads()) quiet(pe);
  }
  return meet<kScope>(pe, team, members);
}

}  // namespace unisono::shmem::detail
