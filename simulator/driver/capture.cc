// Begins and ends captures, and applies CUDA's rules to the calls made meanwhile.
#include "capture.h"

#include <cudaTypedefs.h>

namespace unisono::simulator {
namespace {

auto& open_captures = immortal<std::vector<std::shared_ptr<Capture>>>();
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool restricts_this_thread(const Capture& capture) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  if (capture.thread == std::this_thread::get_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

bool is_joined(const Graph& graph, const std::vector<size_t>& last_steps) {
  std::vector<bool> is_awaited(graph.steps.size());
  for (size_t step : last_steps) is_awaited[step] = true;
  for (size_t i = 0; i < graph.steps.size(); i++) {
    if (graph.steps[i].is_added) {
      is_awaited[i] = true;
    } else {
      for (size_t earlier : graph.steps[i].after) is_awaited[earlier] = true;
    }
  }
  return std::ranges::count(is_awaited, false) == 0;
}

CUstreamCaptureStatus capture_status(const Stream& stream) {
  if (stream.kind == Stream::kLegacy) {
    for (const Stream* other : all_streams()) {
      require(other->device != stream.device || other->kind != Stream::kBlocking || !other->captured.capture,
              CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for a capture");
    }
  }
  if (!stream.captured.capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.captured.capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                 : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

void add_step(CapturePoint& point, Step step) {
  require(point.capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not being captured");
  std::vector<Step>& steps = graphs.at(point.capture->graph)->steps;
  step.after = std::move(point.steps);
  point.steps = {steps.size()};
  steps.push_back(std::move(step));
}

std::shared_ptr<Graph> end_capture(Capture& capture) {
  capture.has_ended = true;
  for (Stream* stream : all_streams()) {
    if (stream->captured.capture.get() == &capture) stream->captured = {};
  }
  std::shared_ptr<Graph> graph = graphs.remove(capture.graph);
  std::erase_if(open_captures, [](const auto& open) { return open->has_ended; });
  return graph;
}

void forbid_in(const CapturePoint& point, CUresult status, const char* reason) {
  if (!point.capture) return;
  point.capture->is_invalidated = true;
  throw Refusal{status, reason};
}

void require_no_capture_on(const Device& device) {
  for (const Stream* stream : all_streams()) {
    if (stream->device != &device) continue;
    forbid_in(stream->captured, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
              "one of the device's streams is being captured");
  }
}

void require_safe_during_captures() {
  bool is_safe = true;
  for (const auto& capture : open_captures) {
    if (!restricts_this_thread(*capture)) continue;
    capture->is_invalidated = true;
    is_safe = false;
  }
  require(is_safe, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          "a capture is under way, and this thread's mode is not relaxed");
}

}  // namespace unisono::simulator

using namespace unisono::simulator;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return entry([&] {
    require(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE, "unknown mode");
    std::swap(*mode, thread_mode);
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return entry([&] {
    static uint64_t latest_id;
    std::shared_ptr<Stream> stream = find_stream(handle);
    require(stream->kind != Stream::kLegacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the legacy stream cannot be captured");
    require(!stream->captured.capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is already being captured");
    CUgraph graph = graphs.add(std::make_shared<Graph>());
    open_captures.push_back(
        std::make_shared<Capture>(++latest_id, mode, std::this_thread::get_id(), stream.get(), graph));
    stream->captured = {open_captures.back(), {}};
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* result) {
  return entry([&] {
    *result = nullptr;
    std::shared_ptr<Stream> stream = find_stream(handle);
    auto [capture, last_steps] = stream->captured;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not being captured");
    if (capture->origin != stream.get()) {
      forbid_in(stream->captured, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
    }
    require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
    std::shared_ptr<Graph> graph = end_capture(*capture);
    require(!capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            "an earlier error invalidated the capture");
    require(is_joined(*graph, last_steps), CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            "a forked stream has not joined again");
    *result = graphs.add(graph);
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return entry([&] { *status = capture_status(*find_stream(stream)); });
}

// CUDA 13's header declares only a later version of this call, but its drivers keep this one.
extern "C" std::remove_pointer_t<PFN_cuStreamGetCaptureInfo_v11030> cuStreamGetCaptureInfo_v2;

CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** dependencies,
                                   size_t* dependency_count) {
  return entry([&] {
    std::shared_ptr<Stream> stream = find_stream(handle);
    *status = capture_status(*stream);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (id) *id = stream->captured.capture->id;
    if (graph) *graph = stream->captured.capture->graph;
    static thread_local std::vector<CUgraphNode> nodes;
    nodes.clear();
    for (size_t step : stream->captured.steps) nodes.push_back(node_of(step));
    if (dependencies) *dependencies = nodes.data();
    if (dependency_count) *dependency_count = nodes.size();
  });
}
