// A strict network plugin for NCCL, over Unix sockets. It takes every liberty that the contract gives a
// plugin, makes every demand of it, and ends the process at a broken rule. VERSION is that of its interface.
//
// Connections come late, requests are often refused, a send waits for its receive and reads its source only
// then, nothing moves outside `test`, and bytes reach a GPU only when they are flushed. As in AWS's plugin,
// closing a connection that has requests breaks all that the same thread has begun.
//
// SIMULATED_PLUGIN_FAULT is "init", "devices" (none), "offload", "connections" (too few), "loss" (of a byte
// in long transfers), or "isend" (which fails from the 200th on).
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// Keeps what a version has added, from that version on.
#define KEEP(...) __VA_ARGS__
#define DROP(...)
#if VERSION >= 9
#define V9 KEEP
typedef size_t Size;
#else
#define V9 DROP
typedef int Size;
#endif
#if VERSION >= 10
#define V10 KEEP
#else
#define V10 DROP
#endif
#if VERSION == 10
#define ONLY_V10 KEEP
#else
#define ONLY_V10 DROP
#endif
#if VERSION >= 11
#define V11 KEEP
#else
#define V11 DROP
#endif
#if VERSION >= 12
#define V12 KEEP
#else
#define V12 DROP
#endif

enum { kSuccess = 0, kSystemError = 2, kRemoteError = 6 };
enum { kHost = 1, kCuda = 2, kWarn = 2, kInfo = 3 };
enum { kHandleBytes = 128, kMostRequests = 32, kDevices = 2, kLongest = VERSION >= 9 ? 50000 : 1 << 30 };

typedef void (*Logger)(int level, unsigned long subsystems, const char* file, int line, const char* format,
                       ...);
typedef int (*Profiler)(void** event, int kind, void* parent, int64_t plugin, void* data);

typedef struct {
  int trafficClass;
} Config;

typedef struct {
  char *name, *pciPath;
  uint64_t guid;
  int ptrSupport, regIsGlobal;
  V9(int forceFlush;)
  int speed, port;
  float latency;
  int maxComms, maxRecvs, netDeviceType, netDeviceVersion;
  V9(int ndevs; int devs[VERSION >= 12 ? 8 : 4]; size_t maxP2pBytes, maxCollBytes;)
  V11(int maxMultiRequestSize;)
  V12(int16_t railId, planeId;)
} Properties;

typedef struct {
  atomic_int children;
} Context;

// One for each thread that listens or connects. It is never freed.
typedef struct {
  atomic_bool is_broken;
} Endpoint;

// All of its 128 bytes matter, and a caller's progress is kept in it.
typedef struct {
  int calls;
  char name[kHandleBytes - 2 * sizeof(int)];
  int seal;
} Handle;
_Static_assert(sizeof(Handle) == kHandleBytes, "it fills the handle");

typedef struct {
  Context* context;
  Endpoint* endpoint;
  int socket, calls;
  bool has_accepted;
} Listener;

typedef struct Connection Connection;

typedef struct {
  Connection* connection;
  char *start, *on_bus;
  size_t bytes;
  bool is_gpu;
} Registration;

// A transfer is its length and then its bytes. A GPU's are held here until they are flushed.
typedef struct {
  Connection* connection;
  Registration* registration;
  char *address, *held;
  uint64_t room, length, moved;
  bool is_live, is_done, is_flush;
  int tests;
} Request;

typedef struct Unflushed {
  struct Unflushed* next;
  char *address, *held;
  size_t bytes;
} Unflushed;

struct Connection {
  Context* context;
  Endpoint* endpoint;
  int socket, registrations;
  bool is_sender;
  atomic_flag is_in_use;
  unsigned dice;
  // The receiver sends a byte for each receive that it posts.
  uint64_t posted, finished, credits;
  Request* queue[kMostRequests];
  Request requests[kMostRequests];
  Unflushed* unflushed;
};

static Logger logger;
static Context only_context;
static atomic_int inits, objects, connections, listens, sends, refusals, flushes;

static bool has_fault(const char* name) {
  const char* fault = getenv("SIMULATED_PLUGIN_FAULT");
  return fault && !strcmp(fault, name);
}

static void require(bool holds, const char* rule) {
  if (holds) return;
  fprintf(stderr, "strict plugin: broken rule: %s\n", rule);
  _Exit(70);
}

static int fail(int code, const char* what) {
  logger(kWarn, ~0ul, __FILE__, __LINE__, "%s, %d times out of %.1f", what, 1, 1.0);
  return code;
}

__attribute__((destructor)) static void report(void) {
  if (!getenv("SIMULATED_PLUGIN_REPORT")) return;
  fprintf(stderr, "strict plugin: %d objects left, %d refusals, %d flushes\n", objects, refusals, flushes);
}

static void* create(size_t bytes, Context* context) {
  require(context, "the context comes from init");
  objects++;
  context->children++;
  return calloc(1, bytes);
}

static int destroy(void* object, Context* context, int socket) {
  objects--;
  context->children--;
  close(socket);
  free(object);
  return kSuccess;
}

static int init(V11(void** context, uint64_t id, Config* config, ) Logger log V10(, Profiler profiler)) {
  require(inits++ == 0 || VERSION >= 11, "it is initialised once");
  (logger = log)(kInfo, 1, __func__, __LINE__, "strict, of version %d", VERSION);
  V10(void* event; require(profiler(&event, 0, NULL, 0, NULL) == kSuccess, "the profiler can be called");)
  if (has_fault("init")) return fail(kSystemError, "its driver is not loaded");
  V11((void)id; require(config->trafficClass == -1, "no traffic class was set");)
  // The first context may stay, for the devices.
  V11(objects += inits > 1; *context = calloc(1, sizeof(Context));)
  return kSuccess;
}

#if VERSION >= 11
static int finalize(void* context) {
  require(((Context*)context)->children == 0, "a context ends after all that is in it");
  objects--;
  free(context);
  return kSuccess;
}
#endif

static int devices(int* count) {
  require(inits > 0, "init comes first");
  *count = has_fault("devices") ? 0 : kDevices;
  return kSuccess;
}

// The first device is slow, as one for storage would be. With SIMULATED_PLUGIN_TWINS the second is its
// equal, and sits beside it.
static int get_properties(int device, Properties* properties) {
  require(device >= 0 && device < kDevices, "a device is one of those counted");
  memset(properties, 0x7f, sizeof *properties);
  properties->name = device == 0 ? "slow" : "fast";
  properties->pciPath = device == 0 ? NULL : "/no/such/device";
  if (getenv("SIMULATED_SYSFS"))
    properties->pciPath =
        device == 0 ? "/sys/bus/pci/devices/f0f0:b0:00.0" : "/sys/bus/pci/devices/f0f0:b1:00.0";
  properties->ptrSupport = kHost | kCuda;
  properties->speed = device == 0 ? 10000 : 400000;
  if (device == 1 && getenv("SIMULATED_PLUGIN_TWINS")) {
    properties->pciPath = "/sys/bus/pci/devices/f0f0:b2:00.0";
    properties->speed = 10000;
  }
  properties->maxComms = has_fault("connections") ? 1 : 65536;
  properties->maxRecvs = 1;
  properties->netDeviceType = has_fault("offload");
  V9(properties->maxP2pBytes = kLongest;)
  return kSuccess;
}

static struct sockaddr_un address_of(const Handle* handle) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  memcpy(address.sun_path + 1, handle->name, sizeof address.sun_path - 1);
  return address;
}

static int open_socket(void) { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

static Endpoint* own_endpoint(void) {
  static _Thread_local Endpoint* endpoint;
  return endpoint = endpoint && !endpoint->is_broken ? endpoint : calloc(1, sizeof(Endpoint));
}

static int start_listening(V11(void* given, ) int device, void* opaque, void** result) {
  Context* context = &only_context;
  V11(context = given;)
  require(device >= 0 && device < kDevices, "a device is one of those counted");
  Handle* handle = opaque;
  *handle = (Handle){.seal = VERSION};
  snprintf(handle->name, sizeof handle->name, "strict plugin %d %d", getpid(), listens++);
  const struct sockaddr_un address = address_of(handle);
  const int socket = open_socket();
  if (bind(socket, (const void*)&address, sizeof address) || listen(socket, 1))
    return close(socket), fail(kSystemError, strerror(errno));
  Listener* listener = *result = create(sizeof(Listener), context);
  *listener = (Listener){.context = context, .endpoint = own_endpoint(), .socket = socket};
  return kSuccess;
}

static Connection* open_connection(Context* context, Endpoint* endpoint, int socket, bool is_sender) {
  Connection* connection = create(sizeof(Connection), context);
  *connection = (Connection){.context = context,
                             .endpoint = endpoint,
                             .socket = socket,
                             .is_sender = is_sender,
                             .dice = connections++};
  return connection;
}

static int connect_to(V11(void* given, ) int device, ONLY_V10(Config* config, ) void* opaque, void** result,
                      void** offload) {
  Context* context = &only_context;
  V11(context = given;)
  ONLY_V10(require(config->trafficClass == -1, "no traffic class was set");)
  Handle* handle = opaque;
  require(device >= 0 && device < kDevices, "a device is one of those counted");
  require(handle->seal == VERSION && handle->calls >= 0, "a handle is carried whole, and used once");
  require(!offload || !*offload, "nobody has asked for offload");
  *result = NULL;
  if (handle->calls++ < 3) return kSuccess;
  handle->calls = -1;
  const struct sockaddr_un address = address_of(handle);
  const int socket = open_socket();
  if (socket < 0 || connect(socket, (const void*)&address, sizeof address))
    return close(socket), fail(kSystemError, "nobody can be reached");
  *result = open_connection(context, own_endpoint(), socket, true);
  return kSuccess;
}

static int accept_from(void* opaque, void** result, void** offload) {
  Listener* listener = opaque;
  require(!listener->has_accepted, "a listener gives one connection");
  require(!offload || !*offload, "nobody has asked for offload");
  *result = NULL;
  if (listener->calls++ < 3) return kSuccess;
  const int socket = accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (socket < 0) return errno == EAGAIN ? kSuccess : fail(kSystemError, strerror(errno));
  listener->has_accepted = true;
  *result = open_connection(listener->context, listener->endpoint, socket, false);
  return kSuccess;
}

// Without a simulated driver in the process, the host's memory stands in for a GPU's.
static char* find_on_gpu(void* start, size_t bytes) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!driver) return start;
  enum { kOrdinalAttribute = 9 };
  int ordinal = -1, attribute = kOrdinalAttribute;
  void* output = &ordinal;
  ((int (*)(unsigned, int*, void**, void*))dlsym(driver, "cuPointerGetAttributes"))(1, &attribute, &output,
                                                                                    start);
  return ((char* (*)(void*, size_t, int))dlsym(driver, "simulated_bus_address"))(start, bytes, ordinal);
}

static int register_memory(void* opaque, void* start, size_t bytes, int type, void** result) {
  require(bytes > 0 && (type == kHost || type == kCuda), "memory has a size and a type");
  char* on_bus = type == kCuda ? find_on_gpu(start, bytes) : start;
  require(on_bus, "the driver opens this memory to a network");
  Registration* registration = *result = malloc(sizeof(Registration));
  *registration = (Registration){opaque, start, on_bus, bytes, type == kCuda};
  registration->connection->registrations++;
  return kSuccess;
}

static int deregister_memory(void* opaque, void* given) {
  Connection* connection = opaque;
  require(((Registration*)given)->connection == connection, "memory is registered for each connection");
  for (int index = 0; index < kMostRequests; index++)
    if (connection->requests[index].registration == given) connection->requests[index].registration = NULL;
  connection->registrations--;
  free(given);
  return kSuccess;
}

// Null for a request that it refuses.
static Request* begin(Connection* connection, char* address, size_t bytes, Registration* memory,
                      bool is_flush) {
  require(memory && memory->connection == connection, "memory is registered for each connection");
  require(address >= memory->start && address + bytes <= memory->start + memory->bytes,
          "a buffer is registered");
  require(bytes <= kLongest, "maxP2pBytes");
  if (!is_flush && rand_r(&connection->dice) % 4 == 0) {
    refusals++;
    return NULL;
  }
  Request* request = connection->requests;
  while (request < connection->requests + kMostRequests && request->is_live) request++;
  require(request < connection->requests + kMostRequests, "a connection has at most 32 requests");
  *request = (Request){connection,          memory,          memory->on_bus + (address - memory->start),
                       .room = bytes,       .length = bytes, .is_live = true,
                       .is_flush = is_flush};
  if (!is_flush) connection->queue[connection->posted++ % kMostRequests] = request;
  return request;
}

static int isend(void* opaque, void* address, Size bytes, int tag, void* memory,
                 V10(void* profiled, ) void** result) {
  require(((Connection*)opaque)->is_sender && tag == 0 V10(&&!profiled), "a send takes a sending connection");
  if (has_fault("isend") && ++sends >= 200) return fail(kSystemError, "its card has gone");
  *result = begin(opaque, address, bytes, memory, false);
  return kSuccess;
}

static int irecv(void* opaque, int count, void** addresses, Size* sizes, int* tags, void** memories,
                 V10(void** profiled, ) void** result) {
  Connection* connection = opaque;
  require(!connection->is_sender && count == 1 && tags[0] == 0 V10(&&!profiled[0]), "maxRecvs");
  require(*result != (void*)1, "a completion is not optional");
  *result = begin(connection, addresses[0], sizes[0], memories[0], false);
  // If the sender has gone, the test says so.
  if (*result) send(connection->socket, "", 1, MSG_NOSIGNAL);
  return kSuccess;
}

static int iflush(void* opaque, int count, void** addresses, int* sizes, void** memories, void** result) {
  require(count == 1 && sizes[0] > 0 && ((Registration*)memories[0])->is_gpu, "a flush is for a GPU's bytes");
  *result = begin(opaque, addresses[0], sizes[0], memories[0], true);
  flushes++;
  return kSuccess;
}

static void flush(Request* request) {
  for (Unflushed **place = &request->connection->unflushed, *found; (found = *place);) {
    if (found->address != request->address || found->bytes != request->length) {
      place = &found->next;
      continue;
    }
    memcpy(found->address, found->held, found->bytes);
    *place = found->next;
    free(found->held), free(found);
  }
  request->is_done = true;
}

// Moves the oldest transfer. It gives an error, or -1 when it can go no further.
static int step(Connection* connection) {
  if (connection->finished == connection->posted) return -1;
  Request* request = connection->queue[connection->finished % kMostRequests];
  require(request->registration, "memory stays registered while it is in use");
  const bool is_length = request->moved < sizeof request->length;
  const uint64_t offset = request->moved - (is_length ? 0 : sizeof request->length);
  if (!is_length && !connection->is_sender && request->registration->is_gpu && !request->held)
    request->held = malloc(request->length);
  char* place = (is_length       ? (char*)&request->length
                 : request->held ? request->held
                                 : request->address) +
                offset;
  const size_t rest = (is_length ? sizeof request->length : request->length) - offset;
  char credits[kMostRequests];
  const bool lacks_credit = connection->is_sender && connection->credits == connection->finished;
  const ssize_t moved = lacks_credit            ? recv(connection->socket, credits, sizeof credits, 0)
                        : connection->is_sender ? send(connection->socket, place, rest, MSG_NOSIGNAL)
                                                : recv(connection->socket, place, rest, 0);
  if (moved < 0 && errno == EAGAIN) return -1;
  if (moved <= 0) return kRemoteError;
  *(lacks_credit ? &connection->credits : &request->moved) += moved;
  if (request->moved < sizeof request->length) return kSuccess;
  require(request->length <= request->room, "a receive is at least as long as its send");
  if (request->moved < sizeof request->length + request->length) return kSuccess;
  if (request->held) {
    Unflushed* unflushed = malloc(sizeof(Unflushed));
    *unflushed = (Unflushed){connection->unflushed, request->address, request->held, request->length};
    connection->unflushed = unflushed, request->held = NULL;
  } else if (has_fault("loss") && !connection->is_sender && request->length > 8000) {
    request->address[request->length - 1] = 0;
  }
  request->is_done = true, connection->finished++;
  return kSuccess;
}

static int test(void* opaque, int* is_done, int* sizes) {
  Request* request = opaque;
  Connection* connection = request->connection;
  require(request->is_live, "a request is not tested once it is done");
  if (connection->endpoint->is_broken)
    return fail(kSystemError, "another connection has broken the endpoint");
  require(!atomic_flag_test_and_set(&connection->is_in_use), "one thread uses a connection at a time");
  int status = kSuccess;
  if (request->is_flush && request->tests++ > 1) flush(request);
  while (!request->is_flush && !request->is_done && status == kSuccess) status = step(connection);
  atomic_flag_clear(&connection->is_in_use);
  *is_done = request->is_done, request->is_live = !request->is_done;
  if (request->is_done && sizes) *sizes = request->length;
  return status > kSuccess ? fail(status, "the peer has hung up") : kSuccess;
}

static int close_connection(Connection* connection, bool is_sender) {
  require(connection->is_sender == is_sender, "each kind of connection has its own way to close");
  require(connection->registrations == 0, "memory is deregistered before its connection closes");
  if (connection->posted > connection->finished) connection->endpoint->is_broken = true;
  for (int index = 0; index < kMostRequests; index++) free(connection->requests[index].held);
  for (Unflushed* found; (found = connection->unflushed); free(found->held), free(found))
    connection->unflushed = found->next;
  return destroy(connection, connection->context, connection->socket);
}

static int close_send(void* connection) { return close_connection(connection, true); }
static int close_recv(void* connection) { return close_connection(connection, false); }

static int close_listen(void* opaque) {
  Listener* listener = opaque;
  return destroy(listener, listener->context, listener->socket);
}

#define JOIN(name, version) name##version
#define SYMBOL(version) JOIN(ncclNetPlugin_v, version)

// The members of ncclNet_vN_t, in their order. Those that a plugin may lack are null.
const void* const SYMBOL(VERSION)[] = {"Strict",
                                       init,
                                       devices,
                                       get_properties,
                                       start_listening,
                                       connect_to,
                                       accept_from,
                                       register_memory,
                                       NULL,
                                       deregister_memory,
                                       isend,
                                       irecv,
                                       iflush,
                                       test,
                                       close_send,
                                       close_recv,
                                       close_listen,
                                       NULL,
                                       NULL,
                                       V9(NULL, ) V11(finalize, NULL)};
