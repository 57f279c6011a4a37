// Stream capture, and the calls that it forbids.
#pragma once

#include <thread>

#include "graph.h"

namespace unisono::simulator {

struct Capture {
  uint64_t id;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  const Stream* origin;
  CUgraph graph;
  bool is_invalidated = false, has_ended = false;
};

// Adds a step after `point`, and moves `point` past it.
void add_step(CapturePoint& point, Step step);

// Releases the capture's streams, and gives up its graph.
std::shared_ptr<Graph> end_capture(Capture& capture);

// Each of these invalidates the captures for whose sake it refuses.
void forbid_in(const CapturePoint& point, CUresult status, const char* reason);
void require_no_capture_on(const Device& device);

// For calls that CUDA deems unsafe while a capture is under way, unless the thread's mode is relaxed.
void require_safe_during_captures();

}  // namespace unisono::simulator
