// Replays graphs, and destroys user objects once nothing refers to them.
#include "graph.h"

#include <cudaTypedefs.h>

#include "capture.h"
#include "pool.h"

namespace unisono::simulator {

struct UserObject {
  void* pointer;
  CUhostFn destroy;
  unsigned program_references;

  ~UserObject() {
    run_in_pool([pointer = pointer, destroy = destroy] {
      is_in_callback = true;
      destroy(pointer);
      is_in_callback = false;
    });
  }
};

namespace {

struct Executable {
  Device* device;
  std::shared_ptr<Graph> graph;
  Frontier latest_replay;
};

auto& executables = immortal<Handles<CUgraphExec, Executable>>();
auto& user_objects = immortal<Handles<CUuserObject, UserObject>>();

std::shared_ptr<Stream> stream_for(const Executable& executable, CUstream handle) {
  std::shared_ptr<Stream> stream = use_stream(handle);
  forbid_in(stream->captured, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured");
  require(executable.device == stream->device, CUDA_ERROR_INVALID_HANDLE, "the graph is another device's");
  return stream;
}

Frontier replay_step(const Step& step, Frontier after, const std::shared_ptr<Graph>& graph) {
  if (step.kind == Step::kTask) return queue(step.task, std::move(after), graph);
  if (step.kind == Step::kWait) {
    merge(after, step.event->frontier);
  } else {
    step.event->was_recorded = true;
    step.event->captured = {};
    step.event->frontier = after;
  }
  return after;
}

Frontier replay(const std::shared_ptr<Graph>& graph, const Frontier& start) {
  if (graph->steps.empty()) return start;
  std::vector<Frontier> ends(graph->steps.size());
  std::vector<bool> is_followed(graph->steps.size());
  for (bool is_added : {false, true}) {
    for (size_t i = 0; i < ends.size(); i++) {
      const Step& step = graph->steps[i];
      if (step.is_added != is_added) continue;
      Frontier after = step.after.empty() ? start : Frontier();
      for (size_t earlier : step.after) {
        merge(after, ends[earlier]);
        is_followed[earlier] = true;
      }
      ends[i] = replay_step(step, std::move(after), graph);
    }
  }
  Frontier end;
  for (size_t i = 0; i < ends.size(); i++) {
    if (!is_followed[i]) merge(end, ends[i]);
  }
  return end;
}

CUresult edit_edges(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, size_t count, bool adds) {
  return entry([&] {
    std::vector<Step>& steps = graphs.at(graph)->steps;
    require(adds || !setting("SIMULATED_GRAPH_MEMORY", 0), CUDA_ERROR_NOT_SUPPORTED,
            "a graph that allocates memory keeps its edges");
    for (size_t i = 0; i < count; i++) {
      const size_t earlier = reinterpret_cast<size_t>(from[i]) - 1,
                   later = reinterpret_cast<size_t>(to[i]) - 1;
      require(earlier < steps.size() && later < steps.size(), CUDA_ERROR_INVALID_VALUE,
              "the graph has no such node");
      require(!steps[earlier].is_added && steps[later].is_added, CUDA_ERROR_NOT_SUPPORTED,
              "only edges from a captured node to an added one are simulated");
      const bool existed = std::erase(steps[later].after, earlier) > 0;
      if (adds) steps[later].after.push_back(earlier);
      require(existed != adds, CUDA_ERROR_INVALID_VALUE,
              "the edge is added twice, or removed without being there");
    }
  });
}

void release_references(CUuserObject handle, unsigned count) {
  std::shared_ptr<UserObject> object = user_objects.at(handle);
  require(count && count <= object->program_references, CUDA_ERROR_INVALID_VALUE,
          "not that many references are held");
  if ((object->program_references -= count) == 0) user_objects.remove(handle);
}

}  // namespace
}  // namespace unisono::simulator

using namespace unisono::simulator;

CUresult cuGraphAddEventRecordNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t count,
                                   CUevent event) {
  return entry([&] {
    require(count == 0, CUDA_ERROR_NOT_SUPPORTED, "only nodes without dependencies are simulated");
    std::vector<Step>& steps = graphs.at(graph)->steps;
    steps.push_back({Step::kRecord, nullptr, own_event(event), {}, true});
    *node = node_of(steps.size() - 1);
  });
}

// CUDA 13's header declares only later versions of these calls, but its drivers keep the first.
#undef cuGraphAddDependencies
#undef cuGraphRemoveDependencies
extern "C" std::remove_pointer_t<PFN_cuGraphAddDependencies_v10000> cuGraphAddDependencies;
extern "C" std::remove_pointer_t<PFN_cuGraphRemoveDependencies_v10000> cuGraphRemoveDependencies;

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, size_t count) {
  return edit_edges(graph, from, to, count, true);
}

CUresult cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   size_t count) {
  return edit_edges(graph, from, to, count, false);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return entry([&] {
    auto copy = std::make_shared<Graph>(*graphs.at(graph));
    *executable = executables.add(std::make_shared<Executable>(&current_device(), copy));
  });
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
  return entry([&] { stream_for(*executables.at(executable), stream); });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
  return entry([&] {
    std::shared_ptr<Executable> executable = executables.at(handle);
    std::shared_ptr<Stream> stream = stream_for(*executable, stream_handle);
    for (const Step& step : executable->graph->steps) {
      require(!step.event || !step.event->was_destroyed, CUDA_ERROR_INVALID_HANDLE,
              "the graph uses a destroyed event");
    }
    stream->take_queue();
    // An executable never runs alongside itself.
    merge(stream->frontier, executable->latest_replay);
    executable->latest_replay = stream->frontier = replay(executable->graph, stream->frontier);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return entry([&] { graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return entry([&] { executables.remove(executable); });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn destroy, unsigned references,
                            unsigned flags) {
  return entry([&] {
    require(destroy && references && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, CUDA_ERROR_INVALID_VALUE,
            "a destructor, a reference and CU_USER_OBJECT_NO_DESTRUCTOR_SYNC are needed");
    *object = user_objects.add(std::make_shared<UserObject>(pointer, destroy, references));
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  return entry([&] { release_references(object, count); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  return entry([&] {
    graphs.at(graph)->user_objects.push_back(user_objects.at(object));
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) release_references(object, count);
  });
}
