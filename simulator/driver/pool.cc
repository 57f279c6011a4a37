// A pool that grows to as many threads as there are jobs, since jobs wait for each other.
#include "pool.h"

#include <signal.h>

#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "entry.h"

namespace unisono::simulator {
namespace {

struct Worker {
  Flag has_job;
  std::function<void()> job, afterwards;
};

Mutex pool_mutex;
auto& idle_workers = immortal<std::deque<Worker*>>();

void serve(Worker* worker) {
  sigset_t all;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  while (true) {
    worker->has_job.wait();
    worker->has_job.clear();
    std::exchange(worker->job, nullptr)();
    std::function<void()> afterwards = std::exchange(worker->afterwards, nullptr);
    {
      std::lock_guard lock(pool_mutex);
      idle_workers.push_back(worker);
    }
    afterwards();
  }
}

Worker* take_idle_worker() {
  // To the sanitizer, two jobs on one thread are ordered. So there a thread rests while many others work.
  constexpr size_t kResting = 24;
  std::lock_guard lock(pool_mutex);
  if (idle_workers.size() <= (sanitizer::is_present() ? kResting : 0)) return nullptr;
  auto chosen = sanitizer::is_present() ? idle_workers.begin() : idle_workers.end() - 1;
  Worker* worker = *chosen;
  idle_workers.erase(chosen);
  return worker;
}

Worker* start_worker() {
  Worker* worker = new Worker;
  if (sanitizer::is_present()) AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
  std::thread(serve, worker).detach();
  if (sanitizer::is_present()) AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
  return worker;
}

}  // namespace

void run_in_pool(std::function<void()> job, std::function<void()> afterwards) {
  Worker* worker = take_idle_worker();
  if (!worker) worker = start_worker();
  worker->job = std::move(job);
  worker->afterwards = std::move(afterwards);
  worker->has_job.set();
}

}  // namespace unisono::simulator
