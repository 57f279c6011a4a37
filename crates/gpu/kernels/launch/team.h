// A block is a few teams, each of which waits and moves by itself. While one waits for a peer, the others
// keep the multiprocessor's links busy, which is how rounds overlap.
#pragma once

#include "launch/waiting.h"

namespace unisono {

constexpr u32 kTeamThreads = UNISONO_TEAM;
constexpr u32 kBlockTeams = UNISONO_BLOCK / kTeamThreads;
static_assert(kBlockTeams <= kMostTeams && kTeamThreads >= kMostPlaces);

UNISONO_DEVICE u32 team_in_block() { return arch::thread_index() / kTeamThreads; }
UNISONO_DEVICE u32 team_thread() { return arch::thread_index() % kTeamThreads; }

// Every thread of the team must reach this, which is also a barrier.
UNISONO_DEVICE bool team_any(bool vote) { return arch::team_any(team_in_block(), kTeamThreads, vote); }

// A team among those of the `blocks` that run. Neighbours lie in different blocks.
struct Team {
  u32 number, count;

  UNISONO_DEVICE explicit Team(u32 blocks)
      : number(team_in_block() * blocks + arch::block_index()),
        count(arch::block_size() / kTeamThreads * blocks) {}
};

}  // namespace unisono
