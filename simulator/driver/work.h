// Queued work, as nodes that start once those before them are done.
//
// Streams, events and graphs are all ways of choosing what a new node comes after.
#pragma once

#include <vector>

#include "device.h"

namespace unisono::simulator {

// What one call asked for. A graph runs the same task at each replay.
struct Task {
  Device* device;
  uint32_t blocks;  // 0 for work that takes no multiprocessor.
  std::function<void(uint32_t block)> run;
  uint32_t halves = 1;  // Of a multiprocessor, that each block takes.
};

struct Node;

// A point in time: when all of these nodes are done.
using Frontier = std::vector<std::shared_ptr<Node>>;

template <class T>
void merge(std::vector<T>& into, const std::vector<T>& more) {
  for (const T& item : more) {
    if (std::ranges::find(into, item) == into.end()) into.push_back(item);
  }
}

// `resources` are held until the task has run.
Frontier queue(std::shared_ptr<const Task> task, Frontier after, std::shared_ptr<void> resources = nullptr);

// These tell the sanitizer that the host has seen the work finish, and refuse if the device has failed.
// Waiting releases the driver's lock.
bool has_passed(const Frontier& frontier, const Device& device);
void await(Frontier frontier, const Device& device);
void drain(const Device& device);

}  // namespace unisono::simulator
