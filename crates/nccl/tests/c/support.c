// Runs the case that is named on the command line, or lists them all.
#include "support.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_CASES = 64, MOST_RANKS = 8, DEVICES = 2, SECONDS_BEFORE_A_HANG = 300 };

bool on_gpu;
static CUcontext contexts[DEVICES];
static pthread_barrier_t barrier;
static struct {
  const char* name;
  void (*body)(void);
} cases[MOST_CASES];
static int case_count;

void add_case(const char* name, void (*body)(void)) {
  EXPECT(case_count < MOST_CASES);
  cases[case_count].name = name;
  cases[case_count++].body = body;
}

void fail(const char* file, int line, const char* condition) {
  fprintf(stderr, "%s:%d: expected %s\nlast error: %s\n", file, line, condition, ncclGetLastError(NULL));
  _exit(1);
}

bool last_error_has(const char* words) { return strstr(ncclGetLastError(NULL), words) != NULL; }

static void open_devices(void) {
  OK(cuInit(0));
  for (int ordinal = 0; ordinal < DEVICES; ordinal++) {
    CUdevice device;
    OK(cuDeviceGet(&device, ordinal));
    OK(cuDevicePrimaryCtxRetain(&contexts[ordinal], device));
  }
}

// The driver starts here, so that a case can fork before.
void use_device_of(const Rank* rank) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!on_gpu) return;
  OK(pthread_once(&once, open_devices));
  OK(cuCtxSetCurrent(contexts[rank->rank % DEVICES]));
}

cudaStream_t new_stream(const Rank* rank) {
  CUstream stream = NULL;
  use_device_of(rank);
  if (on_gpu) OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

Rank new_rank(int rank, int ranks) {
  Rank made = {.rank = rank, .ranks = ranks};
  made.stream = new_stream(&made);
  return made;
}

void synchronize(const Rank* rank) {
  use_device_of(rank);
  if (on_gpu) OK(cuStreamSynchronize(rank->stream));
}

typedef struct {
  int rank;
  int ranks;
  ncclUniqueId id;
  void (*body)(Rank*);
} Start;

static void* rank_thread(void* argument) {
  Start* start = argument;
  Rank rank = new_rank(start->rank, start->ranks);
  OK(ncclCommInitRank(&rank.comm, rank.ranks, start->id, rank.rank));
  start->body(&rank);
  synchronize(&rank);
  meet();
  OK(ncclCommDestroy(rank.comm));
  return NULL;
}

void on_threads(int ranks, void (*body)(Rank*)) {
  pthread_t threads[MOST_RANKS];
  Start starts[MOST_RANKS];
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  OK(pthread_barrier_init(&barrier, NULL, ranks));
  for (int rank = 0; rank < ranks; rank++) {
    starts[rank] = (Start){rank, ranks, id, body};
    OK(pthread_create(&threads[rank], NULL, rank_thread, &starts[rank]));
  }
  for (int rank = 0; rank < ranks; rank++) OK(pthread_join(threads[rank], NULL));
  OK(pthread_barrier_destroy(&barrier));
}

static int id_pipe[2];

void pass_id(const Rank* me, ncclUniqueId* id) {
  EXPECT((me->rank ? read(id_pipe[0], id, sizeof *id) : write(id_pipe[1], id, sizeof *id)) == sizeof *id);
}

void on_two_machines(void (*body)(Rank*)) {
  int status = 0;
  ncclUniqueId id;
  OK(pipe(id_pipe));
  Rank me = new_rank(fork() == 0, 2);
  setenv("UNISONO_HOST_ID", me.rank ? "second" : "first", 1);
  if (me.rank == 0) OK(ncclGetUniqueId(&id));
  pass_id(&me, &id);
  OK(ncclCommInitRank(&me.comm, 2, id, me.rank));
  body(&me);
  OK(ncclCommDestroy(me.comm));
  EXPECT(me.rank == 1 || (wait(&status) > 0 && status == 0));
}

void meet(void) { pthread_barrier_wait(&barrier); }

void init_all(Rank* all, int ranks) {
  ncclComm_t comms[MOST_RANKS];
  int devices[MOST_RANKS];
  for (int rank = 0; rank < ranks; rank++) devices[rank] = rank % DEVICES;
  OK(ncclCommInitAll(comms, ranks, devices));
  for (int rank = 0; rank < ranks; rank++) {
    all[rank] = new_rank(rank, ranks);
    all[rank].comm = comms[rank];
  }
}

void destroy_all(Rank* all, int ranks) {
  for (int rank = 0; rank < ranks; rank++) OK(ncclCommDestroy(all[rank].comm));
}

ncclResult_t settled(ncclComm_t comm) {
  for (ncclResult_t state;; usleep(200)) {
    OK(ncclCommGetAsyncError(comm, &state));
    if (state != ncclInProgress) return state;
  }
}

static void copy(const Rank* rank, void* to, const void* from, size_t bytes, bool to_host) {
  use_device_of(rank);
  if (!on_gpu) {
    memcpy(to, from, bytes);
  } else if (to_host) {
    OK(cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, rank->stream));
  } else {
    OK(cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, rank->stream));
  }
  synchronize(rank);
}

float* new_floats(const Rank* rank, size_t count, float first, float step) {
  CUdeviceptr address = 0;
  use_device_of(rank);
  if (on_gpu) OK(cuMemAlloc(&address, count * sizeof(float)));
  float* buffer = on_gpu ? (float*)address : malloc(count * sizeof(float));
  set_floats(rank, buffer, count, first, step);
  return buffer;
}

void set_floats(const Rank* rank, float* buffer, size_t count, float first, float step) {
  float* values = malloc(count * sizeof(float));
  for (size_t index = 0; index < count; index++) values[index] = first + index * step;
  copy(rank, buffer, values, count * sizeof(float), false);
  free(values);
}

bool holds(const Rank* rank, const float* buffer, size_t count, float first, float step) {
  float* values = malloc(count * sizeof(float));
  synchronize(rank);
  copy(rank, values, buffer, count * sizeof(float), true);
  size_t index = 0;
  while (index < count && values[index] == first + index * step) index++;
  if (index < count) fprintf(stderr, "rank %d: element %zu is %g\n", rank->rank, index, values[index]);
  free(values);
  return index == count;
}

void expect_sum(const Rank* rank, ncclComm_t comm, float value, float sum) {
  float* buffer = new_floats(rank, 5, value, 0);
  OK(ncclAllReduce(buffer, buffer, 5, ncclFloat, ncclSum, comm, rank->stream));
  EXPECT_FLOATS(rank, buffer, 5, sum, 0);
}

int main(int count, char** arguments) {
  if (count == 1) {
    for (int index = 0; index < case_count; index++) puts(cases[index].name);
    return 0;
  }
  alarm(SECONDS_BEFORE_A_HANG);
  on_gpu = count > 2 && strcmp(arguments[2], "gpu") == 0;
  for (int index = 0; index < case_count; index++) {
    if (strcmp(arguments[1], cases[index].name) != 0) continue;
    cases[index].body();
    return 0;
  }
  fail(__FILE__, __LINE__, "the name of a case");
}
