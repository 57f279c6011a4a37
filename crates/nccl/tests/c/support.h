// What the cases share: assertions, ranks, and buffers that are on the GPU if one is visible.
#pragma once

#include <cuda.h>
#include <nccl.h>
#include <stdbool.h>

// Defines a case, which runs when the program is given its name.
#define CASE(name)                                                                     \
  static void name(void);                                                              \
  __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
  static void name(void)

#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
// Both libraries give 0 for success.
#define OK(call) EXPECT((int)(call) == 0)
#define REFUSED(call, code, words) EXPECT((call) == (code) && last_error_has(words))
// Waits for the rank's stream, and expects element i to be first + i * step.
#define EXPECT_FLOATS(rank, buffer, count, first, step) EXPECT(holds(rank, buffer, count, first, step))

typedef struct {
  int rank;
  int ranks;
  ncclComm_t comm;
  cudaStream_t stream;
} Rank;

extern bool on_gpu;

void add_case(const char* name, void (*body)(void));
_Noreturn void fail(const char* file, int line, const char* condition);
bool last_error_has(const char* words);

// Makes the rank's GPU current, and gives the rank a stream but no communicator. Ranks alternate between two
// GPUs.
Rank new_rank(int rank, int ranks);
void use_device_of(const Rank* rank);
cudaStream_t new_stream(const Rank* rank);
void synchronize(const Rank* rank);

// Runs `body` on a thread for each rank, between an init and a destroy.
void on_threads(int ranks, void (*body)(Rank*));
// A barrier for those threads.
void meet(void);

// Runs two processes on pretended machines. `pass_id` takes an id from the first to the second.
void on_two_machines(void (*body)(Rank*));
void pass_id(const Rank* me, ncclUniqueId* id);
// Makes every rank on this thread.
void init_all(Rank* all, int ranks);
void destroy_all(Rank* all, int ranks);
// Polls until the communicator's state is no longer ncclInProgress.
ncclResult_t settled(ncclComm_t comm);

// Element i is first + i * step.
float* new_floats(const Rank* rank, size_t count, float first, float step);
void set_floats(const Rank* rank, float* buffer, size_t count, float first, float step);
bool holds(const Rank* rank, const float* buffer, size_t count, float first, float step);
// Expects an all-reduce over `comm` of `value` to give `sum`.
void expect_sum(const Rank* rank, ncclComm_t comm, float value, float sum);
