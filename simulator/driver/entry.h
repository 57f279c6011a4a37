// The shape of every entry point of the simulated driver: lock, check, and explain a refusal.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>

#include "sync.h"

namespace unisono::simulator {

// Guards all of the driver's state, except what is marked otherwise.
inline Mutex driver_mutex;

// A child made by fork loses this, as it does with the real driver.
inline std::atomic<bool> is_initialised;

// Set while the driver runs a function of the program's, which may not call it back.
inline thread_local bool is_in_callback;

// Lets other threads into the driver while this one waits.
struct Unlocked {
  Unlocked() { driver_mutex.unlock(); }
  ~Unlocked() { driver_mutex.lock(); }
};

// Ends the call. A reason is printed; answers that a correct program can get have none.
struct Refusal {
  CUresult status;
  const char* reason = nullptr;
};

inline void require(bool condition, CUresult status, const char* reason = nullptr) {
  if (!condition) throw Refusal{status, reason};
}

CUresult entry(const std::function<void()>& body, const char* name = __builtin_FUNCTION());

// State that kernels may still use while the process exits, and that is therefore never destroyed.
template <class T>
T& immortal() {
  return *new T();
}

// The live objects of one kind, by the handle that the program holds.
template <class Handle, class T>
class Handles {
 public:
  Handle add(std::shared_ptr<T> object) {
    Handle handle = reinterpret_cast<Handle>(object.get());
    live_.emplace(handle, std::move(object));
    return handle;
  }

  std::shared_ptr<T> at(Handle handle) const {
    auto found = live_.find(handle);
    require(found != live_.end(), CUDA_ERROR_INVALID_HANDLE, "the handle is unknown or was destroyed");
    return found->second;
  }

  std::shared_ptr<T> remove(Handle handle) {
    std::shared_ptr<T> object = at(handle);
    live_.erase(handle);
    return object;
  }

  auto begin() const { return live_.begin(); }
  auto end() const { return live_.end(); }

 private:
  std::unordered_map<Handle, std::shared_ptr<T>> live_;
};

}  // namespace unisono::simulator
