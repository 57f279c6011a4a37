// The collectives that move data. Between two meetings, each member fetches what it needs from the others.
//
// The first meeting shows that every source is ready, and the second that every source is free again.
#pragma once

#include "unisono/shmem/teams.h"

namespace unisono::shmem::detail {

// One copy of the loop serves all collectives.
template <Scope kScope>
UNISONO_RARE void fetch(const Pe& pe, u64 to, u64 from, u64 bytes, i32 source) {
  if (to != from || source != i32(pe.number)) get<kScope>(pe, to, from, bytes, source);
}

template <Scope kScope>
UNISONO_RARE bool meet_outlined(const Pe& pe, Team team) {
  return meet<kScope>(pe, team, members_of(pe, team));
}

template <Scope kScope>
UNISONO_DEVICE bool broadcast(const Pe& pe, Team team, u64 to, u64 from, u64 bytes, i32 root) {
  if (!meet_outlined<kScope>(pe, team)) return false;
  fetch<kScope>(pe, to, from, bytes, world_number(members_of(pe, team), root));
  return meet_outlined<kScope>(pe, team);
}

// From each member comes the part of its source that is meant for this one, or else all of it.
template <Scope kScope>
UNISONO_DEVICE bool exchange(const Pe& pe, Team team, u64 to, u64 from, u64 bytes, bool has_parts) {
  const Members members = members_of(pe, team);
  if (!meet_outlined<kScope>(pe, team)) return false;
  if (has_parts) from += members.own * bytes;
  for (i32 turn = 0; turn < members.size; turn++) {
    // Members start with themselves, so that they do not all read one peer at once.
    const i32 member = (members.own + turn) % members.size;
    fetch<kScope>(pe, to + member * bytes, from, bytes, world_number(members, member));
  }
  return meet_outlined<kScope>(pe, team);
}

// Each member gives a size of its own.
template <Scope kScope>
UNISONO_DEVICE bool collect(const Pe& pe, Team team, u64 to, u64 from, u64 bytes) {
  using Threads = Group<kScope>;
  const Members members = members_of(pe, team);
  const u64 contribution = team_state(pe, team) + kTeamState_contribution;
  if (Threads::leads()) arch::store_relaxed(contribution, bytes);
  if (!meet_outlined<kScope>(pe, team)) return false;
  for (i32 member = 0; member < members.size; member++) {
    const i32 source = world_number(members, member);
    const u64 part = Threads::from_leader(
        Threads::leads() ? atomic(pe, Atomic::kFetch, contribution, 8, 0, 0, source, true) : 0);
    fetch<kScope>(pe, to, from, part, source);
    to += part;
  }
  return meet_outlined<kScope>(pe, team);
}

}  // namespace unisono::shmem::detail
