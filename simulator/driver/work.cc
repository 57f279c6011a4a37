// Starts nodes in order, with no more blocks on a device at once than its multiprocessors hold: each takes
// one of the largest, or two of half that size.
#include "work.h"

#include <deque>
#include <mutex>
#include <unordered_set>

#include "pool.h"

namespace unisono::simulator {

struct Node {
  std::shared_ptr<const Task> task;
  std::shared_ptr<void> resources;
  Frontier after, followers;
  size_t unmet = 0;
  uint32_t blocks_started = 0, blocks_finished = 0;
  Flag done;
  uint64_t queued_token, finished_token;  // Only their addresses matter, to the sanitizer.
};

namespace {

struct Schedule {
  std::unordered_set<std::shared_ptr<Node>> unfinished;
  std::deque<std::shared_ptr<Node>> awaiting_room;
  uint32_t free_halves = 2 * kMultiprocessors;
  uint64_t finished_token;
};

Schedule* const schedules = new Schedule[kMostCards];
std::atomic<unsigned long long> kernel_launches;

void finish_block(const std::shared_ptr<Node>& node);

uint32_t halves_of(const Node& node) { return node.task->halves; }

void start_block(const std::shared_ptr<Node>& node, uint32_t block) {
  auto run = [node = node.get(), block] {
    sanitizer::acquire(&node->queued_token);
    for (const auto& earlier : node->after) sanitizer::acquire(&earlier->finished_token);
    if (node->task->device->failure == CUDA_SUCCESS) node->task->run(block);
    sanitizer::release(&node->finished_token);
    sanitizer::release(&schedules[node->task->device->ordinal].finished_token);
  };
  run_in_pool(run, [node] {
    std::lock_guard lock(driver_mutex);
    finish_block(node);
  });
}

void admit_blocks(Schedule& schedule) {
  while (!schedule.awaiting_room.empty() &&
         halves_of(*schedule.awaiting_room.front()) <= schedule.free_halves) {
    std::shared_ptr<Node> node = schedule.awaiting_room.front();
    schedule.free_halves -= halves_of(*node);
    start_block(node, node->blocks_started++);
    if (node->blocks_started == node->task->blocks) schedule.awaiting_room.pop_front();
  }
}

void start_node(const std::shared_ptr<Node>& node) {
  if (node->task->blocks == 0) return start_block(node, 0);
  Schedule& schedule = schedules[node->task->device->ordinal];
  schedule.awaiting_room.push_back(node);
  admit_blocks(schedule);
}

void finish_block(const std::shared_ptr<Node>& node) {
  Schedule& schedule = schedules[node->task->device->ordinal];
  if (node->task->blocks) {
    schedule.free_halves += halves_of(*node);
    admit_blocks(schedule);
  }
  if (++node->blocks_finished < node->task->blocks) return;
  for (const auto& follower : node->followers) {
    if (--follower->unmet == 0) start_node(follower);
  }
  node->task = nullptr;
  node->resources = nullptr;
  node->after.clear();
  node->followers.clear();
  schedule.unfinished.erase(node);
  node->done.set();
}

}  // namespace

Frontier queue(std::shared_ptr<const Task> task, Frontier after, std::shared_ptr<void> resources) {
  auto node = std::make_shared<Node>();
  node->task = std::move(task);
  node->after = std::move(after);
  node->resources = std::move(resources);
  sanitizer::acquire(&sanitizer::known_to_host);
  sanitizer::release(&node->queued_token);
  if (node->task->blocks) kernel_launches++;
  schedules[node->task->device->ordinal].unfinished.insert(node);
  for (const auto& earlier : node->after) {
    if (earlier->done.is_set()) continue;
    earlier->followers.push_back(node);
    node->unmet++;
  }
  if (node->unmet == 0) start_node(node);
  return {node};
}

bool has_passed(const Frontier& frontier, const Device& device) {
  device.require_healthy();
  if (!std::ranges::all_of(frontier, [](const auto& node) { return node->done.is_set(); })) return false;
  for (const auto& node : frontier) sanitizer::acquire(&node->finished_token);
  sanitizer::release(&sanitizer::known_to_host);
  return true;
}

void await(Frontier frontier, const Device& device) {
  {
    Unlocked unlocked;
    for (const auto& node : frontier) node->done.wait();
  }
  has_passed(frontier, device);
}

void drain(const Device& device) {
  Schedule& schedule = schedules[device.ordinal];
  await(Frontier(schedule.unfinished.begin(), schedule.unfinished.end()), device);
  sanitizer::acquire(&schedule.finished_token);
  sanitizer::release(&sanitizer::known_to_host);
}

}  // namespace unisono::simulator

// How many kernels this process has queued, those of graph replays included.
extern "C" unsigned long long simulatedLaunchCount();
unsigned long long simulatedLaunchCount() { return unisono::simulator::kernel_launches; }

// How much of a card this process's running blocks take, in halves of a multiprocessor.
extern "C" unsigned long long simulatedOccupancy(int card);
unsigned long long simulatedOccupancy(int card) {
  using namespace unisono::simulator;
  std::lock_guard lock(driver_mutex);
  return 2 * kMultiprocessors - schedules[card].free_halves;
}
