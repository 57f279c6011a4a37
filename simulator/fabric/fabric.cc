// A strict libfabric for the threads of one process. It demands every mode that it names, moves data only
// while queues are read, reorders all that it may, often says FI_EAGAIN, and ends the process at a broken
// rule.
//
// SIMULATED_FABRIC is "verbs", "efa" or "cxi", whose demands it takes on. SIMULATED_FABRIC_PLANT names a
// demand that it makes without saying so, which is what a user who ignored it would meet, or is "early", for
// a completion that comes without the last byte of its data, or "cuda", for a provider that cannot do without
// calling CUDA.
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

namespace {

bool is_set(const char* name, const std::string& value) { return getenv(name) && getenv(name) == value; }
bool is_planted(const char* fault) { return is_set("SIMULATED_FABRIC_PLANT", fault); }

const bool kIsCxi = is_set("SIMULATED_FABRIC", "cxi");
const bool kIsEfa = is_set("SIMULATED_FABRIC", "efa");
constexpr int kCudaApiPermitted = 10;  // From version 1.18.
const int kMrMode =
    FI_MR_ALLOCATED | (kIsCxi ? FI_MR_ENDPOINT : FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY);
const uint64_t kMode = kIsCxi ? FI_CONTEXT2 : FI_CONTEXT | FI_RX_CQ_DATA;
const size_t kContextBytes = kIsCxi ? sizeof(fi_context2) : sizeof(fi_context);
constexpr size_t kLongestMessage = 50000, kQueueDepth = 48, kFirstAddress = 1000;

void require(bool holds, const char* rule) {
  if (holds) return;
  fprintf(stderr, "libfabric double: broken rule: %s\n", rule);
  _Exit(70);
}

std::mutex world;
std::mt19937_64 dice;
uint64_t reordered, refused, from_gpus, open_domains;

__attribute__((destructor)) void report() {
  fprintf(stderr, "libfabric double: reordered %lu refused %lu\n", reordered, refused);
  if (open_domains) fprintf(stderr, "libfabric double: a domain was left open\n");
  if (from_gpus) fprintf(stderr, "libfabric double: %lu writes came from a GPU\n", from_gpus);
}

// Things that come out in any order. Now and then one stays for very long.
template <class T>
struct Bag {
  std::vector<std::pair<int, T>> items;

  void add(T item) { items.push_back({dice() % 300 == 0 ? 400 : dice() % 4, item}); }

  template <class Take>
  void shake(Take take) {
    for (size_t index = items.size(); index-- > 0;) {
      if (items[index].first-- > 0 || !take(items[index].second)) continue;
      reordered += index > 0;
      items.erase(items.begin() + index);
    }
  }
};

struct Domain;
struct Region : fid_mr {
  Domain* domain;
  char* start;
  char* on_bus;  // Where the bytes really are.
  size_t bytes;
  uint64_t access, real_key;
  bool is_device, is_bound, is_enabled;
};

struct Domain : fid_domain {
  uint64_t caps;
  std::string fabric;
  bool may_call_cuda = true;
  std::map<uint64_t, Region*> regions;
  int children;
};

struct Child {
  Domain* domain;
};
struct Table : fid_av, Child {
  std::vector<size_t> endpoints;
};
struct Queue : fid_cq, Child {
  struct Endpoint* endpoint;
  Bag<fi_cq_err_entry> entries;
  std::vector<fi_cq_err_entry> errors;
};

struct Operation {
  iovec local;
  void *descriptor, *context;
  size_t peer;
  uint64_t flags, data;
  fi_rma_iov remote;
};

struct Endpoint : fid_ep, Child {
  size_t number;
  Table* table;
  Queue* queue;
  bool is_enabled;
  Bag<Operation> operations;
  std::vector<Operation> receives;
  std::set<void*> contexts;
  // A connection is made when the endpoint that is called reads its queue.
  std::set<size_t> callers, accepted;
};

std::vector<Endpoint*> endpoints;

template <class T>
T* as(fid* object) {
  return reinterpret_cast<T*>(object);
}

// Gives where its bytes really are.
const char* check_buffer(Domain* domain, const Operation& operation, uint64_t access) {
  const char* start = static_cast<char*>(operation.local.iov_base);
  const char* on_bus = start;
  bool needs_descriptor = kMrMode & FI_MR_LOCAL, is_described = false;
  for (auto [key, region] : domain->regions) {
    if (start < region->start || start + operation.local.iov_len > region->start + region->bytes) continue;
    on_bus = region->on_bus + (start - region->start);
    needs_descriptor |= region->is_device;
    is_described |= region->mem_desc == operation.descriptor && region->is_enabled && region->access & access;
  }
  require(is_described || (!needs_descriptor && !operation.descriptor),
          "FI_MR_LOCAL: a buffer needs its descriptor");
  return on_bus;
}

void lend_context(Endpoint* endpoint, void* context) {
  require(context && endpoint->contexts.insert(context).second, "FI_CONTEXT: each operation needs its own");
  memset(context, 0x5a, kContextBytes);
}

void return_context(Endpoint* endpoint, void* context) {
  if (!context) return;
  require(!memcmp(context, std::string(kContextBytes, 0x5a).data(), kContextBytes),
          "FI_CONTEXT: it was changed");
  endpoint->contexts.erase(context);
}

ssize_t post(fid_ep* object, Operation operation) {
  const std::lock_guard guard(world);
  Endpoint* endpoint = static_cast<Endpoint*>(object);
  require(endpoint->is_enabled, "the endpoint must be enabled");
  require(operation.local.iov_len <= kLongestMessage, "max_msg_size");
  check_buffer(endpoint->domain, operation, operation.flags & (FI_SEND | FI_RECV | FI_WRITE));
  bool is_taken = dice() % 5 != 0;
  if (!(operation.flags & FI_RECV)) {
    require(operation.peer - kFirstAddress < endpoint->table->endpoints.size(),
            "an address must be inserted");
    operation.peer = endpoint->table->endpoints[operation.peer - kFirstAddress];
    if (Endpoint* peer = endpoints[operation.peer]) {
      require(peer->domain->fabric == endpoint->domain->fabric, "efa and efa-direct do not mix");
      peer->callers.insert(endpoint->number);
      is_taken &= peer->accepted.count(endpoint->number) && endpoint->operations.items.size() < kQueueDepth;
    }
  }
  if (!is_taken) return refused++, -FI_EAGAIN;
  lend_context(endpoint, operation.context);
  operation.flags& FI_RECV ? endpoint->receives.push_back(operation) : endpoint->operations.add(operation);
  return 0;
}

// Where a write lands, or null.
char* locate(Endpoint* target, const Operation& write) {
  const auto found = target->domain->regions.find(write.remote.key);
  if (found == target->domain->regions.end()) return nullptr;
  const Region* region = found->second;
  const uint64_t offset = write.remote.addr - (kMrMode & FI_MR_VIRT_ADDR ? uint64_t(region->start) : 0);
  require(offset <= region->bytes && write.remote.len <= region->bytes - offset,
          "FI_MR_VIRT_ADDR: a write misses its region");
  require(region->is_enabled && region->access & FI_REMOTE_WRITE, "FI_MR_ENDPOINT: a target is not enabled");
  require(!region->is_device || write.flags & FI_DELIVERY_COMPLETE,
          "FI_HMEM: only delivery makes data visible");
  return region->on_bus + offset;
}

// The source is read as late as can be. False if the target has no receive posted.
bool deliver(Endpoint* origin, Operation& operation) {
  Endpoint* target = endpoints[operation.peer];
  const bool is_write = operation.flags & FI_WRITE, has_data = operation.flags & FI_REMOTE_CQ_DATA;
  char* place = target && is_write ? locate(target, operation) : nullptr;
  fi_cq_err_entry sent = {}, arrived = {};
  sent.op_context = operation.context;
  sent.flags = is_write ? FI_RMA | FI_WRITE : FI_MSG | FI_SEND;
  if (!target || (is_write && !place)) {
    sent.err = target ? FI_EACCES : FI_ENOTCONN;
    return origin->queue->errors.push_back(sent), true;
  }
  if (!is_write || (has_data && kMode & FI_RX_CQ_DATA)) {
    if (target->receives.empty()) return false;
    const Operation receive = target->receives.front();
    target->receives.erase(target->receives.begin());
    require(is_write || operation.local.iov_len <= receive.local.iov_len, "a message must fit its receive");
    arrived.op_context = receive.context;
    place = is_write ? place : static_cast<char*>(receive.local.iov_base);
  }
  const char* source = check_buffer(origin->domain, operation, FI_SEND | FI_WRITE);
  from_gpus += source != operation.local.iov_base;
  const bool is_cut_short = is_planted("early") && operation.local.iov_len > 10000;
  memcpy(place, source, operation.local.iov_len - is_cut_short);
  arrived.flags = is_write ? FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA : FI_MSG | FI_RECV;
  arrived.len = operation.local.iov_len;
  arrived.data = uint32_t(operation.data);
  if (!is_write || has_data) target->queue->entries.add(arrived);
  origin->queue->entries.add(sent);
  return true;
}

ssize_t read_queue(fid_cq* object, void* buffer, size_t room) {
  const std::lock_guard guard(world);
  Queue* queue = static_cast<Queue*>(object);
  Endpoint* endpoint = queue->endpoint;
  endpoint->accepted = endpoint->callers;
  endpoint->operations.shake([&](Operation& operation) { return deliver(endpoint, operation); });
  if (!queue->errors.empty()) return -FI_EAVAIL;
  size_t count = 0;
  queue->entries.shake([&](fi_cq_err_entry& entry) {
    if (count == room) return false;
    return_context(endpoint, entry.op_context);
    static_cast<fi_cq_data_entry*>(buffer)[count++] = {entry.op_context, entry.flags, entry.len, nullptr,
                                                       entry.data};
    return true;
  });
  return count > 0 ? ssize_t(count) : -FI_EAGAIN;
}

// A table of operations, with the entries that `fill` sets.
template <class T, class Fill>
T* table_of(Fill fill) {
  static T* const table = [&] {
    T* table = new T{};
    table->size = sizeof(T);
    fill(*table);
    return table;
  }();
  return table;
}

template <class T>
int close_child(fid* object) {
  const std::lock_guard guard(world);
  as<T>(object)->domain->children--;
  delete as<T>(object);
  return 0;
}

template <class T>
T* new_child(fid_domain* domain, fi_ops* operations) {
  const std::lock_guard guard(world);
  T* child = new T{};
  child->domain = static_cast<Domain*>(domain);
  child->domain->children++;
  child->fid.ops = operations;
  return child;
}

int open_table(fid_domain* domain, fi_av_attr*, fid_av** table, void*) {
  *table = new_child<Table>(domain, table_of<fi_ops>([](auto& ops) { ops.close = close_child<Table>; }));
  (*table)->ops = table_of<fi_ops_av>([](auto& ops) {
    ops.insert = [](fid_av* table, const void* address, size_t, fi_addr_t* number, uint64_t, void*) {
      std::vector<size_t>& known = static_cast<Table*>(table)->endpoints;
      *number = kFirstAddress + known.size();
      known.push_back(*static_cast<const size_t*>(address));
      return 1;
    };
  });
  return 0;
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** queue, void*) {
  if (attributes->wait_obj != FI_WAIT_NONE || attributes->format != FI_CQ_FORMAT_DATA) return -FI_ENOSYS;
  *queue = new_child<Queue>(domain, table_of<fi_ops>([](auto& ops) { ops.close = close_child<Queue>; }));
  (*queue)->ops = table_of<fi_ops_cq>([](auto& ops) {
    ops.read = read_queue;
    ops.readerr = [](fid_cq* object, fi_cq_err_entry* entry, uint64_t) -> ssize_t {
      const std::lock_guard guard(world);
      Queue* queue = static_cast<Queue*>(object);
      *entry = queue->errors.back();
      queue->errors.pop_back();
      return return_context(queue->endpoint, entry->op_context), 1;
    };
  });
  return 0;
}

int close_endpoint(fid* object) {
  {
    const std::lock_guard guard(world);
    for (auto [key, region] : as<Endpoint>(object)->domain->regions)
      if (region->is_bound) return -FI_EBUSY;
    endpoints[as<Endpoint>(object)->number] = nullptr;
  }
  return close_child<Endpoint>(object);
}

int bind_endpoint(fid* object, fid* other, uint64_t flags) {
  Endpoint* endpoint = as<Endpoint>(object);
  require(!endpoint->is_enabled, "an endpoint is bound before it is enabled");
  if (flags == 0) return endpoint->table = as<Table>(other), 0;
  endpoint->queue = as<Queue>(other);
  return endpoint->queue->endpoint = endpoint, 0;
}

int open_endpoint(fid_domain* domain, fi_info*, fid_ep** object, void*) {
  Endpoint* endpoint =
      new_child<Endpoint>(domain, table_of<fi_ops>([](auto& ops) {
                            ops.close = close_endpoint;
                            ops.bind = bind_endpoint;
                            ops.control = [](fid* object, int command, void*) {
                              Endpoint* endpoint = as<Endpoint>(object);
                              require(command == FI_ENABLE && endpoint->table && endpoint->queue,
                                      "an endpoint needs a table and a queue");
                              return endpoint->is_enabled = true, 0;
                            };
                          }));
  endpoint->ops = table_of<fi_ops_ep>([](auto& ops) {
    ops.setopt = [](fid* object, int level, int option, const void* value, size_t bytes) {
      require(!as<Endpoint>(object)->is_enabled, "an option is set before the endpoint is enabled");
      if (level != FI_OPT_ENDPOINT || option != kCudaApiPermitted || bytes != sizeof(bool)) return -FI_EINVAL;
      if (is_planted("cuda")) return -FI_EOPNOTSUPP;
      return as<Endpoint>(object)->domain->may_call_cuda = *static_cast<const bool*>(value), 0;
    };
  });
  endpoint->cm = table_of<fi_ops_cm>([](auto& ops) {
    ops.getname = [](fid* object, void* address, size_t* bytes) {
      return memcpy(address, &as<Endpoint>(object)->number, *bytes = sizeof(size_t)), 0;
    };
  });
  endpoint->msg = table_of<fi_ops_msg>([](auto& ops) {
    ops.recv = [](fid_ep* endpoint, void* buffer, size_t bytes, void* descriptor, fi_addr_t, void* context) {
      return post(endpoint, {{buffer, bytes}, descriptor, context, 0, FI_RECV, 0, {}});
    };
    ops.sendmsg = [](fid_ep* endpoint, const fi_msg* send, uint64_t flags) {
      return post(endpoint, {*send->msg_iov, *send->desc, send->context, send->addr, flags | FI_SEND, 0, {}});
    };
  });
  endpoint->rma = table_of<fi_ops_rma>([](auto& ops) {
    ops.writemsg = [](fid_ep* endpoint, const fi_msg_rma* write, uint64_t flags) {
      require(!(kIsCxi && flags & FI_REMOTE_CQ_DATA), "cq_data_size: writes carry no data here");
      require(flags & (FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE),
              "nothing would show that a write is in place");
      require(write->msg_iov->iov_len == write->rma_iov->len, "a write's two sides must have one length");
      return post(endpoint, {*write->msg_iov, *write->desc, write->context, write->addr, flags | FI_WRITE,
                             write->data, *write->rma_iov});
    };
  });
  const std::lock_guard guard(world);
  endpoint->number = endpoints.size();
  endpoints.push_back(endpoint);
  return *object = endpoint, 0;
}

// Without a simulated driver in the process, the host's memory stands in for a GPU's.
char* find_on_gpu(const fi_mr_attr& attributes) {
  const auto [start, bytes] = *attributes.mr_iov;
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!driver) return static_cast<char*>(start);
  const auto find = reinterpret_cast<char* (*)(void*, size_t, int)>(dlsym(driver, "simulated_bus_address"));
  return find(start, bytes, attributes.device.cuda);
}

int open_region(fid* domain, const fi_mr_attr* attributes, uint64_t, fid_mr** object) {
  Region* region = new_child<Region>(
      as<Domain>(domain), table_of<fi_ops>([](auto& ops) {
        ops.close = [](fid* object) {
          std::unique_lock guard(world);
          as<Region>(object)->domain->regions.erase(as<Region>(object)->real_key);
          return guard.unlock(), close_child<Region>(object);
        };
        ops.bind = [](fid* object, fid*, uint64_t) { return as<Region>(object)->is_bound = true, 0; };
        ops.control = [](fid* object, int command, void*) {
          const std::lock_guard guard(world);
          require(command == FI_ENABLE && as<Region>(object)->is_bound, "a region is bound and then enabled");
          return as<Region>(object)->is_enabled = true, 0;
        };
      }));
  const std::lock_guard guard(world);
  region->start = static_cast<char*>(attributes->mr_iov->iov_base);
  region->bytes = attributes->mr_iov->iov_len;
  region->access = attributes->access;
  region->is_device = attributes->iface != FI_HMEM_SYSTEM;
  region->on_bus = region->is_device ? find_on_gpu(*attributes) : region->start;
  require(region->on_bus, "FI_HMEM: the driver does not open this memory to a network");
  region->is_enabled = !(kMrMode & FI_MR_ENDPOINT);
  region->key = region->real_key = kMrMode & FI_MR_PROV_KEY ? dice() >> 32 : attributes->requested_key;
  if (!(region->access & FI_REMOTE_WRITE)) region->key = FI_KEY_NOTAVAIL;
  region->mem_desc = &region->real_key;
  const size_t lead = size_t(region->start) % 4096;
  require(msync(region->start - lead, lead + region->bytes, MS_ASYNC) == 0,
          "FI_MR_ALLOCATED: it is not mapped");
  require(!region->is_device || region->domain->caps & FI_HMEM, "FI_HMEM was not asked for");
  require(!region->is_device || !region->domain->may_call_cuda, "the provider must not call CUDA");
  require(region->real_key >> 32 == 0 && region->domain->regions.emplace(region->real_key, region).second,
          "mr_key_size: a key must fit, and be unique");
  return *object = region, 0;
}

int open_domain(fid_fabric*, fi_info* info, fid_domain** object, void*) {
  if (kIsCxi && !strcmp(info->domain_attr->name, "card0")) return -FI_ENODEV;
  Domain* domain = new Domain{};
  domain->caps = info->caps;
  domain->fabric = info->fabric_attr->name;
  domain->fid.ops = table_of<fi_ops>([](auto& ops) {
    ops.close = [](fid* object) {
      require(as<Domain>(object)->children == 0, "a domain is closed after all that is in it");
      const std::lock_guard guard(world);
      open_domains--;
      return delete as<Domain>(object), 0;
    };
  });
  domain->ops = table_of<fi_ops_domain>([](auto& ops) {
    ops.av_open = open_table;
    ops.cq_open = open_queue;
    ops.endpoint = open_endpoint;
  });
  domain->mr = table_of<fi_ops_mr>([](auto& ops) { ops.regattr = open_region; });
  const std::lock_guard guard(world);
  open_domains++;
  return *object = domain, 0;
}

struct Info : fi_info {
  fi_tx_attr tx;
  fi_rx_attr rx;
  fi_ep_attr ep;
  fi_domain_attr domain;
  fi_fabric_attr fabric;
};

uint64_t unless_planted(const char* name, uint64_t bit) { return is_planted(name) ? ~bit : ~0ull; }

}  // namespace

uint32_t fi_version() { return FI_VERSION(1, 18); }
const char* fi_strerror(int code) { return strerror(code); }

fi_info* fi_dupinfo(const fi_info* original) {
  Info* info = original ? new Info(*static_cast<const Info*>(original)) : new Info{};
  info->next = nullptr;
  info->tx_attr = &info->tx, info->rx_attr = &info->rx, info->ep_attr = &info->ep;
  info->domain_attr = &info->domain, info->fabric_attr = &info->fabric;
  return info;
}

void fi_freeinfo(fi_info* info) {
  if (info->next) fi_freeinfo(info->next);
  delete static_cast<Info*>(info);
}

int fi_getinfo(uint32_t, const char*, const char*, uint64_t, const fi_info* hints, fi_info** list) {
  const int mr_mode = kMrMode | (hints->caps & FI_HMEM ? FI_MR_HMEM : 0);
  if (kMode & ~hints->mode || mr_mode & ~hints->domain_attr->mr_mode || hints->ep_attr->type != FI_EP_RDM)
    return -FI_ENODATA;
  *list = nullptr;
  require(!kIsEfa || is_set("FI_EFA_FORK_SAFE", "1"), "a fork would end the process");
  // Machines list EFA's two fabrics in either order.
  static std::atomic<int> machines;
  thread_local const bool is_reversed = machines++ % 2;
  for (const char* card : {"card1", "card0"}) {
    const bool is_direct = kIsEfa && (card[4] == '0') != is_reversed;
    fi_info* info = fi_dupinfo(hints);
    info->mode = kMode;
    info->ep_attr->max_msg_size = is_planted("max_msg_size") ? SIZE_MAX : kLongestMessage;
    info->fabric_attr->prov_name = const_cast<char*>(kIsCxi ? "cxi" : kIsEfa ? "efa" : "verbs;ofi_rxm");
    info->fabric_attr->name = const_cast<char*>(is_direct ? "efa-direct" : kIsEfa ? "efa" : "network");
    info->domain_attr->name = const_cast<char*>(card);
    info->domain_attr->mr_mode = mr_mode & unless_planted("FI_MR_LOCAL", FI_MR_LOCAL) &
                                 unless_planted("FI_MR_VIRT_ADDR", FI_MR_VIRT_ADDR) &
                                 unless_planted("FI_MR_ENDPOINT", FI_MR_ENDPOINT) &
                                 unless_planted("FI_MR_HMEM", FI_MR_HMEM);
    info->domain_attr->mr_key_size = is_planted("mr_key_size") ? 8 : 4;
    info->domain_attr->cq_data_size = 4;
    info->next = *list;
    *list = info;
  }
  return 0;
}

int fi_fabric(fi_fabric_attr*, fid_fabric** fabric, void*) {
  *fabric = new fid_fabric{};
  (*fabric)->fid.ops = table_of<fi_ops>(
      [](auto& ops) { ops.close = [](fid* object) { return delete as<fid_fabric>(object), 0; }; });
  (*fabric)->ops = table_of<fi_ops_fabric>([](auto& ops) { ops.domain = open_domain; });
  return 0;
}
