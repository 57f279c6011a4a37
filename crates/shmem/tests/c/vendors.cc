// The vendors' calls from the host, on a stream, and in a kernel that is compiled at run time.
//
// Its arguments are the directory of the headers' text, this directory, and what to do.
#include <cuda.h>
#include <nvrtc.h>
#include <signal.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "expect.h"
#include "vendor_kernels.h"

namespace fs = std::filesystem;
using Ints = std::vector<int>;

struct Arguments {
  Arrays arrays;
  int team, waits_for_ever;
};

const char* const kSource = R"(
  #include "vendor_kernels.h"
  struct Arguments { Arrays arrays; int team, waits_for_ever; };
  UNISONO_KERNEL(test, Arguments, 128) {
    if (args.waits_for_ever) return nvshmem_int_wait_until(args.arrays.to, NVSHMEM_CMP_EQ, 42);
    use_nvshmem(args.arrays);
    use_rocshmem(args.arrays, rocshmem::rocshmem_team_t(args.team));
  })";

CUfunction load_kernel(std::initializer_list<fs::path> directories) {
  std::vector<std::string> names, texts;
  for (const fs::path& directory : directories) {
    for (const auto& file : fs::recursive_directory_iterator(directory)) {
      if (!file.is_regular_file()) continue;
      std::ostringstream text;
      text << std::ifstream(file.path()).rdbuf();
      names.push_back(file.path().lexically_relative(directory));
      texts.push_back(text.str());
    }
  }
  std::vector<const char*> name_list, text_list;
  for (const std::string& name : names) name_list.push_back(name.c_str());
  for (const std::string& text : texts) text_list.push_back(text.c_str());
#if defined(__HIP_PLATFORM_AMD__)
  const char* options[] = {"--offload-arch=gfx942", "-std=c++17"};
#else
  const char* options[] = {"--gpu-architecture=sm_90", "--std=c++17"};
#endif
  nvrtcProgram program;
  EXPECT(!nvrtcCreateProgram(&program, kSource, "test.cu", names.size(), text_list.data(), name_list.data()));
  const bool failed = nvrtcCompileProgram(program, 2, options);
  size_t bytes;
  EXPECT(!(failed ? nvrtcGetProgramLogSize : nvrtcGetCUBINSize)(program, &bytes));
  std::string output(bytes, 0);
  EXPECT(!(failed ? nvrtcGetProgramLog : nvrtcGetCUBIN)(program, output.data()));
  if (failed) fputs(output.c_str(), stderr);
  CUmodule module;
  CUfunction kernel;
  EXPECT(!failed && !cuModuleLoadData(&module, output.data()) &&
         !cuModuleGetFunction(&kernel, module, "test"));
  EXPECT(!nvshmemx_cumodule_init(module));
  return kernel;
}

Ints read(const int* array, size_t count) {
  Ints values(count);
  nvshmem_int_get(values.data(), array, count, nvshmem_my_pe());
  return values;
}

void from_the_host(CUstream stream) {
  const int me = nvshmem_my_pe(), pes = nvshmem_n_pes(), next = (me + 1) % pes,
            previous = (me + pes - 1) % pes;
  // Enough for several blocks, whose signal must follow them all.
  const size_t many = 200000;
  int *from = (int*)nvshmem_calloc(many, 4), *to = (int*)rocshmem::rocshmem_calloc(many, 4);
  uint64_t* flag = (uint64_t*)nvshmem_calloc(1, 8);
  EXPECT(!nvshmem_malloc(size_t(1) << 50) && nvshmem_ptr(to, me) == to);
  nvshmem_int_put(from, Ints(many, me + 1).data(), many, me);
  nvshmemx_int_put_signal_on_stream(to, from, many, flag, 1, NVSHMEM_SIGNAL_ADD, next, stream);
  nvshmemx_signal_wait_until_on_stream(flag, NVSHMEM_CMP_GE, 1, stream);
  EXPECT(!cuStreamSynchronize(stream) && read(to, many) == Ints(many, previous + 1));

  // Each replay must meet the other PEs anew.
  CUgraph graph;
  CUgraphExec replay;
  EXPECT(!cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  nvshmemx_int_sum_reduce_on_stream(NVSHMEM_TEAM_WORLD, from, from, 2, stream);
  rocshmem::rocshmem_barrier_all_on_stream(stream);
  EXPECT(!cuStreamEndCapture(stream, &graph) && !cuGraphInstantiate(&replay, graph, 0));
  EXPECT(!cuGraphLaunch(replay, stream) && !cuGraphLaunch(replay, stream) && !cuStreamSynchronize(stream));
  const int sum = pes * pes * (pes + 1) / 2;
  EXPECT(read(from, 3) == (Ints{sum, sum, me + 1}));

  nvshmem_int_iput(to, from + 1, 2, 1, 2, next);
  EXPECT(nvshmem_int_atomic_fetch_add(to + 1, 10, next) == me + 1);
  nvshmem_barrier_all();
  EXPECT(read(to, 3) == (Ints{sum, previous + 11, previous + 1}));
  EXPECT(nvshmem_int_wait_until_any(to, 3, nullptr, NVSHMEM_CMP_EQ, previous + 11) == 1);
  EXPECT(!nvshmem_int_fcollect(NVSHMEM_TEAM_WORLD, to, from + 2, 1) && read(to, pes).back() == pes);
  nvshmem_free(from);
}

int main(int, char** arguments) {
  using namespace rocshmem;
  const std::string task = arguments[3];
  if (task == "early") nvshmem_malloc(8);
  unisono::shmem::Start other_version;
  other_version.version++;
  if (task == "version") unisono_shmem_start(&other_version);

  // As NVSHMEM's programs do, it chooses its GPU after it has started.
#if defined(__HIP_PLATFORM_AMD__)
  nvshmem_init();
#else
  rocshmem_init();
#endif
  const int me = nvshmem_my_pe(), local = nvshmem_team_my_pe(NVSHMEMX_TEAM_NODE), pes = nvshmem_n_pes();
  EXPECT(nvshmemx_init_status() == NVSHMEM_STATUS_IS_BOOTSTRAPPED);
  int gpus;
  CUcontext context;
  CUstream stream;
  EXPECT(!cuDeviceGetCount(&gpus) && !cuDevicePrimaryCtxRetain(&context, local % gpus) &&
         !cuCtxSetCurrent(context));
  EXPECT(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  const bool is_offloaded = rocshmem_query_backend_type() == BackendType::RO_BACKEND;
  if (task == "address") nvshmem_int_p(&gpus, 1, 0);

  const CUfunction kernel = load_kernel({arguments[1], arguments[2]});
  rocshmem_team_t reversed;
  EXPECT(!rocshmem_team_split_strided(ROCSHMEM_TEAM_WORLD, pes - 1, -1, pes, nullptr, 0, &reversed));
  int* ints = (int*)nvshmem_calloc(512, 4);
  Arguments words = {
      {ints, ints + 128, ints + 511, (uint64_t*)nvshmem_calloc(2, 8)}, reversed, task == "killed"};
  if (task == "killed" && me == 1) raise(SIGKILL);
  void* parameters[] = {&words};
  EXPECT(!cuLaunchKernel(kernel, 1, 1, 1, 100, 1, 1, 0, stream, parameters, nullptr) &&
         !cuStreamSynchronize(stream));
  EXPECT(read(words.arrays.errors, 1) == Ints{0} && read(ints + 256, 1) == Ints{1000 * me});

  from_the_host(stream);
  rocshmem_finalize();
  printf("PE %d passed on %s, as number %d of its machine\n", me, is_offloaded ? "ro" : "ipc", local);
}
