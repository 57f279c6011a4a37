// Graphs: recorded steps, and the program's objects that live as long as they do.
#pragma once

#include "stream.h"

namespace unisono::simulator {

struct Step {
  enum Kind { kTask, kRecord, kWait } kind;
  std::shared_ptr<const Task> task;
  std::shared_ptr<Event> event;
  std::vector<size_t> after = {};  // Earlier steps.
};

struct UserObject;

struct Graph {
  std::vector<Step> steps;
  std::vector<std::shared_ptr<UserObject>> user_objects;
};

inline auto& graphs = immortal<Handles<CUgraph, Graph>>();

}  // namespace unisono::simulator
