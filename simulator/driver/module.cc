// Loads what the simulated compiler made, and launches its kernels.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "../image.h"
#include "block.h"
#include "capture.h"

namespace unisono::simulator {
namespace {

struct Library {
  void* handle;
  size_t shared_module, shared_bytes;
};

struct Module {
  Device* device;
  Library library;
  std::map<std::string, CUfunction> loaded_functions = {};
};

auto& modules = immortal<Handles<CUmodule, Module>>();
auto& functions = immortal<Handles<CUfunction, Function>>();
auto& libraries_by_content = immortal<std::map<std::string, Library>>();

size_t thread_local_bytes(const std::string& object) {
  const auto* header = reinterpret_cast<const ElfW(Ehdr)*>(object.data());
  const auto* segments = reinterpret_cast<const ElfW(Phdr)*>(object.data() + header->e_phoff);
  for (int i = 0; i < header->e_phnum; i++) {
    if (segments[i].p_type == PT_TLS) return segments[i].p_memsz;
  }
  return 0;
}

// The file stays open, so that its name stays unique and the sanitizer can read its symbols.
Library load_library(const std::string& object) {
  if (libraries_by_content.contains(object)) return libraries_by_content[object];
  int file = memfd_create("simulated-kernels", MFD_CLOEXEC);
  require(write(file, object.data(), object.size()) == ssize_t(object.size()), CUDA_ERROR_OUT_OF_MEMORY);
  Library library = {dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW), 0, 0};
  if (!library.handle) throw Refusal{CUDA_ERROR_INVALID_IMAGE, dlerror()};
  dlinfo(library.handle, RTLD_DI_TLS_MODID, &library.shared_module);
  library.shared_bytes = thread_local_bytes(object);
  constexpr size_t kMostSharedBytes = 48 << 10;
  require(library.shared_bytes <= kMostSharedBytes, CUDA_ERROR_INVALID_IMAGE,
          "it uses too much shared memory");
  return libraries_by_content[object] = library;
}

std::shared_ptr<Function> own_function(CUfunction handle) {
  std::shared_ptr<Function> function = functions.at(handle);
  require(function->device == &current_device(), CUDA_ERROR_INVALID_HANDLE, "the kernel is another device's");
  return function;
}

void read_attributes(const CUlaunchConfig& config, Launch& launch) {
  for (const CUlaunchAttribute* at = config.attrs; at < config.attrs + config.numAttrs; at++) {
    if (at->id == CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN) {
      launch.is_remote = at->value.memSyncDomain == CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
      continue;
    }
    require(at->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, CUDA_ERROR_NOT_SUPPORTED,
            "this attribute is not simulated");
    launch.may_overlap = at->value.programmaticStreamSerializationAllowed;
  }
}

}  // namespace
}  // namespace unisono::simulator

using namespace unisono::simulator;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return entry([&] {
    Device& device = current_device();
    require_safe_during_captures();
    ImageHeader header;
    memcpy(&header, image, sizeof header);
    require(header.magic == ImageHeader::kMagic, CUDA_ERROR_INVALID_IMAGE,
            "the simulated compiler did not make this");
    require(header.architecture == model.architecture, CUDA_ERROR_NO_BINARY_FOR_GPU,
            "it is for another architecture");
    drain(device);
    Library library =
        load_library(std::string(static_cast<const char*>(image) + sizeof header, header.bytes));
    *module = modules.add(std::make_shared<Module>(&device, library));
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return entry([&] {
    std::shared_ptr<Module> module = modules.at(handle);
    require(module->device == &current_device(), CUDA_ERROR_INVALID_HANDLE, "the module is another device's");
    const Library& library = module->library;
    auto* kernel =
        static_cast<const Kernel*>(dlsym(library.handle, (std::string("simulated_kernel_") + name).c_str()));
    require(kernel, CUDA_ERROR_NOT_FOUND);
    require(kernel->wave == wave_size(), CUDA_ERROR_NO_BINARY_FOR_GPU, "it is for another size of wave");
    if (!module->loaded_functions.contains(name)) {
      // Under lazy loading, this is when a kernel reaches the card.
      drain(*module->device);
      module->loaded_functions[name] = functions.add(std::make_shared<Function>(
          module->device, name, kernel, library.shared_module, library.shared_bytes));
    }
    *function = module->loaded_functions[name];
  });
}

// The variable stays in the library's own memory, which copies take for pageable.
CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule handle, const char* name) {
  return entry([&] {
    void* variable = dlsym(modules.at(handle)->library.handle, name);
    Dl_info info;
    const ElfW(Sym)* symbol = nullptr;
    require(variable && dladdr1(variable, &info, (void**)&symbol, RTLD_DL_SYMENT), CUDA_ERROR_NOT_FOUND);
    if (address) *address = reinterpret_cast<CUdeviceptr>(variable);
    if (bytes) *bytes = symbol->st_size;
  });
}

CUresult cuFuncLoad(CUfunction function) {
  return entry([&] { own_function(function); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return entry([&] {
    own_function(function);
    require(attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CUDA_ERROR_INVALID_VALUE,
            "this attribute is not simulated");
    require(value >= -1 && value <= 100, CUDA_ERROR_INVALID_VALUE, "the carveout is a percentage");
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return entry([&] {
    constexpr int kNominalRegisters = 32;
    own_function(function);
    require(attribute == CU_FUNC_ATTRIBUTE_NUM_REGS, CUDA_ERROR_INVALID_VALUE,
            "this attribute is not simulated");
    *value = kNominalRegisters;
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** parameters, void** extra) {
  return entry([&] {
    constexpr uint32_t kMostArgumentBytes = 32764;
    std::shared_ptr<Function> function = own_function(handle);
    std::shared_ptr<Stream> stream = use_stream(config->hStream);
    const Kernel& kernel = *function->kernel;
    require(config->gridDimY == 1 && config->gridDimZ == 1 && config->blockDimY == 1 &&
                config->blockDimZ == 1 && config->sharedMemBytes == 0 && parameters && !extra,
            CUDA_ERROR_NOT_SUPPORTED,
            "only one dimension, static shared memory and one parameter are simulated");
    require(config->gridDimX && config->blockDimX, CUDA_ERROR_INVALID_VALUE, "the grid is empty");
    require(config->blockDimX <= std::min(kernel.most_threads, kMostThreads), CUDA_ERROR_INVALID_VALUE,
            "the block is larger than the kernel's or the device's bound");
    require(kernel.argument_bytes <= kMostArgumentBytes, CUDA_ERROR_INVALID_VALUE,
            "the parameter is too large");
    Launch launch = {function, config->gridDimX, config->blockDimX, false, false, {}};
    read_attributes(*config, launch);
    launch.arguments.resize(kernel.argument_bytes / sizeof(unisono::Vector) + 1);
    memcpy(launch.arguments.data(), parameters[0], kernel.argument_bytes);
    // A compiler gives a kernel as many registers as its largest block can have. They are handed out to a
    // wave in each quarter of a multiprocessor at a time.
    const auto rows = [](uint32_t threads) { return (threads + 127) / 128; };
    const bool fills =
        2 * rows(config->blockDimX) > rows(std::clamp(kernel.most_threads, kMostThreads / 2, kMostThreads));
    stream->take_queue();
    stream->submit({stream->device, config->gridDimX,
                    [launch = std::move(launch)](uint32_t block) { run_block(launch, block); },
                    fills ? 2u : 1u});
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  CUlaunchConfig config = {grid_x,  grid_y,       grid_z, block_x, block_y,
                           block_z, shared_bytes, stream, nullptr, 0};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}
