// Creates streams and events, and orders work by them.
#include "stream.h"

#include <map>
#include <thread>
#include <utility>

#include "capture.h"

namespace unisono::simulator {
namespace {

auto& streams = immortal<Handles<CUstream, Stream>>();
auto& events = immortal<Handles<CUevent, Event>>();

// By device and thread. The legacy stream belongs to no thread.
auto& default_streams = immortal<std::map<std::pair<int, std::thread::id>, CUstream>>();

CUstream default_stream(Device& device, bool is_per_thread) {
  CUstream& handle =
      default_streams[{device.ordinal, is_per_thread ? std::this_thread::get_id() : std::thread::id()}];
  if (!handle)
    handle =
        streams.add(std::make_shared<Stream>(&device, is_per_thread ? Stream::kBlocking : Stream::kLegacy));
  return handle;
}

void order_against_legacy(Stream& stream) {
  if (stream.kind == Stream::kNonBlocking || stream.captured.capture) return;
  Stream::Kind opposite = stream.kind == Stream::kLegacy ? Stream::kBlocking : Stream::kLegacy;
  for (const auto& [handle, other] : streams) {
    if (other->device != stream.device || other->kind != opposite) continue;
    forbid_in(other->captured, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
              "the legacy stream would wait for a capture");
    merge(stream.frontier, other->frontier);
  }
}

std::shared_ptr<Stream> stream_to_observe(CUstream handle) {
  std::shared_ptr<Stream> stream = use_stream(handle);
  forbid_in(stream->captured, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured");
  require_safe_during_captures();
  return stream;
}

void require_not_stale(const Event& event) {
  require(!event.captured.capture || !event.captured.capture->has_ended, CUDA_ERROR_INVALID_VALUE,
          "the event was last recorded in a capture that has ended");
}

std::shared_ptr<Event> event_to_observe(CUevent handle) {
  std::shared_ptr<Event> event = own_event(handle);
  require_not_stale(*event);
  forbid_in(event->captured, CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture");
  require_safe_during_captures();
  return event;
}

void wait_for_captured(Stream& stream, const Event& event) {
  require(stream.kind != Stream::kLegacy, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
          "the legacy stream cannot be captured");
  if (stream.captured.capture && stream.captured.capture != event.captured.capture) {
    event.captured.capture->is_invalidated = true;
    forbid_in(stream.captured, CUDA_ERROR_STREAM_CAPTURE_MERGE, "the event belongs to another capture");
  }
  stream.captured.capture = event.captured.capture;
  merge(stream.captured.steps, event.captured.steps);
}

void wait_for_uncaptured(Stream& stream, const Event& event) {
  if (!event.was_recorded) return;
  forbid_in(stream.captured, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
            "the event was recorded outside the capture");
  merge(stream.frontier, event.frontier);
  // A stream that only ever waits would otherwise remember every event.
  constexpr size_t kLongestFrontier = 64;
  if (stream.frontier.size() > kLongestFrontier) stream.submit({stream.device, 0, [](uint32_t) {}});
}

}  // namespace

void Stream::take_queue() {
  static auto& taking = immortal<std::vector<Stream*>>();
  const std::chrono::milliseconds moment(setting("SIMULATED_QUEUE_RACE", 0));
  if (moment.count() == 0 || captured.capture || std::exchange(has_queue, true)) return;
  const std::vector<Stream*> rivals = taking;
  taking.push_back(this);
  {
    Unlocked unlocked;
    std::this_thread::sleep_for(moment);
  }
  std::erase(taking, this);
  for (const Stream* rival : all_streams()) {
    if (std::ranges::count(rivals, rival)) merge(frontier, rival->frontier);
  }
}

void Stream::submit(Task task) {
  auto shared = std::make_shared<const Task>(std::move(task));
  if (captured.capture) return add_step(captured, {Step::kTask, shared, nullptr});
  frontier = queue(shared, std::move(frontier));
}

std::shared_ptr<Stream> find_stream(CUstream handle) {
  Device& device = current_device();
  bool is_default = !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
  std::shared_ptr<Stream> stream =
      streams.at(is_default ? default_stream(device, handle == CU_STREAM_PER_THREAD) : handle);
  require(stream->device == &device, CUDA_ERROR_INVALID_HANDLE, "the stream is another device's");
  return stream;
}

std::shared_ptr<Stream> use_stream(CUstream handle) {
  std::shared_ptr<Stream> stream = find_stream(handle);
  require(!stream->captured.capture || !stream->captured.capture->is_invalidated,
          CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture");
  order_against_legacy(*stream);
  return stream;
}

std::shared_ptr<Event> own_event(CUevent handle) {
  std::shared_ptr<Event> event = events.at(handle);
  require(event->device == &current_device(), CUDA_ERROR_INVALID_HANDLE, "the event is another device's");
  return event;
}

std::vector<Stream*> all_streams() {
  std::vector<Stream*> all;
  for (const auto& [handle, stream] : streams) all.push_back(stream.get());
  return all;
}

}  // namespace unisono::simulator

using namespace unisono::simulator;

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return entry([&] {
    require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    *stream = streams.add(
        std::make_shared<Stream>(&current_device(), flags ? Stream::kNonBlocking : Stream::kBlocking));
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return entry([&] {
    if (auto capture = find_stream(handle)->captured.capture;
        capture && capture->origin == streams.at(handle).get()) {
      end_capture(*capture);
    }
    streams.remove(handle);
  });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return entry([&] { *id = find_stream(handle)->id; });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return entry([&] { await(stream_to_observe(handle)->frontier, current_device()); });
}

CUresult cuStreamQuery(CUstream handle) {
  return entry([&] {
    require(has_passed(stream_to_observe(handle)->frontier, current_device()), CUDA_ERROR_NOT_READY);
  });
}

// Unlike the other calls, this one takes an event of any device.
CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent event_handle, unsigned flags) {
  return entry([&] {
    std::shared_ptr<Stream> stream = use_stream(stream_handle);
    std::shared_ptr<Event> event = events.at(event_handle);
    if (flags == CU_EVENT_WAIT_EXTERNAL) return add_step(stream->captured, {Step::kWait, nullptr, event});
    require_not_stale(*event);
    event->captured.capture ? wait_for_captured(*stream, *event) : wait_for_uncaptured(*stream, *event);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return entry([&] { *event = events.add(std::make_shared<Event>(&current_device())); });
}

CUresult cuEventDestroy(CUevent handle) {
  return entry([&] {
    own_event(handle)->was_destroyed = true;
    events.remove(handle);
  });
}

CUresult cuEventRecordWithFlags(CUevent event_handle, CUstream stream_handle, unsigned flags) {
  return entry([&] {
    std::shared_ptr<Stream> stream = use_stream(stream_handle);
    std::shared_ptr<Event> event = own_event(event_handle);
    if (flags == CU_EVENT_RECORD_EXTERNAL) return add_step(stream->captured, {Step::kRecord, nullptr, event});
    event->was_recorded = true;
    event->captured = stream->captured;
    event->frontier = stream->captured.capture ? Frontier() : stream->frontier;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) { return cuEventRecordWithFlags(event, stream, 0); }

CUresult cuEventQuery(CUevent handle) {
  return entry([&] {
    require(has_passed(event_to_observe(handle)->frontier, current_device()), CUDA_ERROR_NOT_READY);
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return entry([&] { await(event_to_observe(handle)->frontier, current_device()); });
}
