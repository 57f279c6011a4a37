// Streams and events: the points in time that new work comes after.
#pragma once

#include "work.h"

namespace unisono::simulator {

struct Capture;

// Where a stream or an event stands within a capture: after these steps of the graph.
struct CapturePoint {
  std::shared_ptr<Capture> capture;
  std::vector<size_t> steps;
};

struct Stream {
  Device* device;
  enum Kind { kLegacy, kBlocking, kNonBlocking } kind;
  Frontier frontier;
  CapturePoint captured;
  uint64_t id = ++made;
  bool has_queue = false;
  static inline uint64_t made;

  // Comes before a launch. Threads whose streams get their hardware queues at the same moment get the same
  // one. SIMULATED_QUEUE_RACE is the length of that moment, in milliseconds.
  void take_queue();

  // Queues the task, or adds it to the graph during a capture.
  void submit(Task task);
};

struct Event {
  Device* device;
  bool was_recorded = false, was_destroyed = false;
  Frontier frontier;
  CapturePoint captured;
};

// A stream of the current device, as it is.
std::shared_ptr<Stream> find_stream(CUstream handle);

// The same, ready for new work: ordered against the legacy stream, and not in an invalidated capture.
std::shared_ptr<Stream> use_stream(CUstream handle);

std::vector<Stream*> all_streams();

// Refuses an event of another device than the current one.
std::shared_ptr<Event> own_event(CUevent handle);

}  // namespace unisono::simulator
