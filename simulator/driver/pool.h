// The threads that do the simulated cards' work.
#pragma once

#include <functional>

namespace unisono::simulator {

// Starts `job` at once on a thread of its own. That thread counts as idle again while it runs `afterwards`,
// so that it can take the next job without another thread being woken.
void run_in_pool(std::function<void()> job, std::function<void()> afterwards = [] {});

}  // namespace unisono::simulator
