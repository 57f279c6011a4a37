// A block is a few teams, each of which waits and moves by itself. While one waits for a peer, the others
// keep the multiprocessor's links busy, which is how rounds overlap.
#pragma once

#include "launch/waiting.h"

namespace unisono {

constexpr u32 kTeamThreads = UNISONO_TEAM, kTeamWaves = kTeamThreads / arch::kWave;
constexpr u32 kBlockTeams = UNISONO_BLOCK / kTeamThreads;
static_assert(kBlockTeams <= kMostTeams);

// The assembler knows that all lanes agree on this, and so on what follows from it. It then leaves out much
// code that would bring them together again.
UNISONO_DEVICE u32 wave_in_block() { return arch::first_in_wave(arch::thread_index() / arch::kWave); }

UNISONO_DEVICE u32 team_in_block() { return arch::thread_index() / kTeamThreads; }
UNISONO_DEVICE u32 team_thread() { return arch::thread_index() % kTeamThreads; }

// Every thread of the team must reach this, which is also a barrier.
UNISONO_DEVICE bool team_any(bool vote) { return arch::team_any(team_in_block(), kTeamThreads, vote); }

// Teams are numbered through the launch, so that neighbours lie in different blocks.
UNISONO_DEVICE u32 team_number(u32 block) { return team_in_block() * arch::grid_size() + block; }
UNISONO_DEVICE u32 team_count() { return arch::block_size() / kTeamThreads * arch::grid_size(); }

}  // namespace unisono
