// What a stream does without a kernel: copies, fills, and writes to and waits on single words.
//
// Addresses are checked when the call is made, and again when its turn comes.
#include <sys/mman.h>

#include <cinttypes>
#include <cstring>
#include <mutex>

#include "capture.h"
#include "memory.h"

namespace unisono::simulator {
namespace {

// A copy between plain allocations needs no peer access.
enum class Engine { kCopy, kDirect };

struct Piece {
  std::shared_ptr<Physical> physical;
  char* host;
  size_t bytes;
};

// Empty if the device cannot use the whole range, which may span adjacent virtual mappings.
std::vector<Piece> pieces_of(const Device& device, uint64_t address, size_t bytes, Engine engine) {
  std::vector<Piece> pieces;
  while (bytes) {
    const Region* region = region_at(address);
    if (!region) return {};
    bool is_staged = engine == Engine::kCopy && region->kind != Region::kVirtual;
    if (!is_staged && !region->is_open_to(device)) return {};
    size_t length = std::min<size_t>(bytes, region->start + region->bytes - address);
    if (length < bytes && region->kind != Region::kVirtual) return {};
    pieces.push_back({region->physical, region->host + (address - region->start), length});
    address += length;
    bytes -= length;
  }
  return pieces;
}

void require_usable(const Device& device, uint64_t address, size_t bytes, Engine engine) {
  require(!pieces_of(device, address, bytes, engine).empty(), CUDA_ERROR_INVALID_VALUE,
          "the range is not mapped, or this device has no access to it");
}

std::vector<Piece> pieces_at_run_time(Device& device, uint64_t address, size_t bytes, Engine engine) {
  std::lock_guard lock(driver_mutex);
  std::vector<Piece> pieces = pieces_of(device, address, bytes, engine);
  if (pieces.empty()) {
    device.fail(CUDA_ERROR_ILLEGAL_ADDRESS,
                "the memory at %#" PRIx64 " was freed while a stream still needed it", address);
  }
  return pieces;
}

// One side of a copy. Host memory that the driver does not know is pageable.
struct Side {
  uint64_t address;
  bool is_pageable;

  Side(const Device& device, uint64_t at, size_t bytes)
      : address(at), is_pageable(!region_at(at) && !reservation_at(at)) {
    uint64_t page = at / getpagesize() * getpagesize();
    if (!is_pageable || msync(reinterpret_cast<void*>(page), at - page + bytes, MS_ASYNC) != 0) {
      require_usable(device, at, bytes, Engine::kCopy);
    }
  }

  std::vector<Piece> pieces(Device& device, size_t bytes) const {
    if (is_pageable) return {{nullptr, reinterpret_cast<char*>(address), bytes}};
    return pieces_at_run_time(device, address, bytes, Engine::kCopy);
  }
};

void copy_pieces(std::vector<Piece> targets, std::vector<Piece> sources) {
  for (auto to = targets.begin(), from = sources.begin(); to != targets.end() && from != sources.end();) {
    size_t bytes = std::min(to->bytes, from->bytes);
    if (from->physical) sanitizer::note_read(from->host, bytes);
    if (to->physical) sanitizer::note_write(to->host, bytes);
    memmove(to->host, from->host, bytes);
    for (auto* side : {&to, &from}) {
      (*side)->host += bytes;
      if (((*side)->bytes -= bytes) == 0) ++*side;
    }
  }
}

// As in CUDA, a pageable source is read before the call returns, and a pageable target is written by then.
void submit_copy(uint64_t target, uint64_t source, size_t bytes, CUstream handle, bool waits) {
  std::shared_ptr<Stream> stream = use_stream(handle);
  if (waits) require_safe_during_captures();
  if (!bytes) return;
  Device* device = stream->device;
  Side to(*device, target, bytes), from(*device, source, bytes);
  bool is_captured = stream->captured.capture != nullptr;
  std::shared_ptr<std::string> staged;
  if (from.is_pageable && !is_captured) {
    staged = std::make_shared<std::string>(reinterpret_cast<char*>(source), bytes);
    from.address = reinterpret_cast<uint64_t>(staged->data());
  }
  stream->submit({device, 0, [device, to, from, bytes, staged](uint32_t) {
                    copy_pieces(to.pieces(*device, bytes), from.pieces(*device, bytes));
                  }});
  if ((waits || to.is_pageable) && !is_captured) await(stream->frontier, *device);
}

struct WordOperation {
  bool is_write;
  uint64_t address;
  uint64_t value;
  unsigned condition;
  size_t bytes = 4;

  bool is_met_by(uint32_t seen) const {
    switch (condition) {
      case CU_STREAM_WAIT_VALUE_EQ:
        return seen == value;
      case CU_STREAM_WAIT_VALUE_AND:
        return seen & value;
      case CU_STREAM_WAIT_VALUE_NOR:
        return ~(seen | value);
      default:
        return int32_t(seen - value) >= 0;
    }
  }

  void run(Device& device) const {
    if (device.failure != CUDA_SUCCESS) return;
    for (const Piece& piece : pieces_at_run_time(device, address, bytes, Engine::kDirect)) {
      uint32_t* word = reinterpret_cast<uint32_t*>(piece.host);
      if (is_write) {
        if (!piece.physical->device) sanitizer::release(&sanitizer::known_to_host);
        sanitizer::release(word);
        if (bytes == 8) return __atomic_store_n(reinterpret_cast<uint64_t*>(word), value, __ATOMIC_RELEASE);
        return __atomic_store_n(word, value, __ATOMIC_RELEASE);
      }
      Backoff backoff;
      while (!is_met_by(__atomic_load_n(word, __ATOMIC_ACQUIRE)) && device.failure == CUDA_SUCCESS)
        backoff.wait();
      sanitizer::acquire(word);
    }
  }
};

void submit_words(CUstream handle, std::vector<WordOperation> operations) {
  std::shared_ptr<Stream> stream = use_stream(handle);
  for (const WordOperation& operation : operations) {
    require(operation.address % operation.bytes == 0, CUDA_ERROR_INVALID_VALUE, "a word is misaligned");
    require(operation.condition <= CU_STREAM_WAIT_VALUE_NOR, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    require_usable(*stream->device, operation.address, operation.bytes, Engine::kDirect);
  }
  stream->submit({stream->device, 0, [device = stream->device, operations](uint32_t) {
                    for (const WordOperation& operation : operations) operation.run(*device);
                  }});
}

WordOperation decode(const CUstreamBatchMemOpParams& parameters) {
  if (parameters.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) {
    return {true, parameters.writeValue.address, parameters.writeValue.value, 0};
  }
  if (parameters.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64) {
    return {true, parameters.writeValue.address, parameters.writeValue.value64, 0, 8};
  }
  require(parameters.operation == CU_STREAM_MEM_OP_WAIT_VALUE_32, CUDA_ERROR_NOT_SUPPORTED,
          "only writes and 32-bit waits are simulated");
  return {false, parameters.waitValue.address, parameters.waitValue.value, parameters.waitValue.flags};
}

uint64_t address_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

}  // namespace
}  // namespace unisono::simulator

using namespace unisono::simulator;

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return entry([&] { submit_copy(to, from, bytes, stream, false); });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return entry([&] { submit_copy(to, from, bytes, CU_STREAM_LEGACY, true); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return cuMemcpy(to, address_of(from), bytes);
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return cuMemcpy(address_of(to), from, bytes);
}
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return cuMemcpyAsync(to, from, bytes, CU_STREAM_LEGACY);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return cuMemcpyAsync(to, address_of(from), bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return cuMemcpyAsync(address_of(to), from, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return cuMemcpyAsync(to, from, bytes, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t bytes, CUstream handle) {
  return entry([&] {
    std::shared_ptr<Stream> stream = use_stream(handle);
    if (!bytes) return;
    Device* device = stream->device;
    require_usable(*device, address, bytes, Engine::kDirect);
    stream->submit({device, 0, [=](uint32_t) {
                      for (const Piece& piece :
                           pieces_at_run_time(*device, address, bytes, Engine::kDirect)) {
                        sanitizer::note_write(piece.host, piece.bytes);
                        memset(piece.host, byte, piece.bytes);
                      }
                    }});
  });
}

CUresult cuMemsetD8(CUdeviceptr address, unsigned char byte, size_t bytes) {
  return cuMemsetD8Async(address, byte, bytes, CU_STREAM_LEGACY);
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* parameters,
                            unsigned flags) {
  return entry([&] {
    require(count < 256 && flags == 0, CUDA_ERROR_INVALID_VALUE, "too many operations, or unknown flags");
    std::vector<WordOperation> operations;
    for (unsigned i = 0; i < count; i++) operations.push_back(decode(parameters[i]));
    submit_words(stream, std::move(operations));
  });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  return entry([&] { submit_words(stream, {{true, address, value, 0}}); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned condition) {
  return entry([&] { submit_words(stream, {{false, address, value, condition}}); });
}
