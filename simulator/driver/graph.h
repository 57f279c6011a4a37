// Graphs: recorded steps, and the program's objects that live as long as they do.
#pragma once

#include "stream.h"

namespace unisono::simulator {

struct Step {
  enum Kind { kTask, kRecord, kWait } kind;
  std::shared_ptr<const Task> task;
  std::shared_ptr<Event> event;
  std::vector<size_t> after = {};  // Earlier steps, unless this one was added by hand.
  bool is_added = false;           // Nothing may follow such a step, and a capture need not join it.
};

inline CUgraphNode node_of(size_t step) { return reinterpret_cast<CUgraphNode>(step + 1); }

struct UserObject;

struct Graph {
  std::vector<Step> steps;
  std::vector<std::shared_ptr<UserObject>> user_objects;
};

inline auto& graphs = immortal<Handles<CUgraph, Graph>>();

}  // namespace unisono::simulator
