// A stand-in for NVRTC, which compiles kernels for the CPU with g++.
//
// SIMULATED_WAVE sets the lanes in a wave. SIMULATED_PLANT_FROM is replaced by SIMULATED_PLANT_TO wherever
// it occurs, or only in SIMULATED_PLANT_FILE, to plant a fault. Kernels are instrumented if this process runs
// under ThreadSanitizer.
#include <dlfcn.h>
#include <fcntl.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "image.h"

struct _nvrtcProgram {
  struct File {
    std::string name, text;
  };

  std::vector<File> files;  // The source, then its headers.
  std::string log, image;
};

namespace {

namespace fs = std::filesystem;
using unisono::simulator::ImageHeader;

constexpr int kArchitectures[] = {75, 80, 86, 89, 90, 100, 103, 120, 121};

std::string read_file(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

// The simulated driver, under the name `driver`, and arch/simulator.h lie beside this library.
fs::path own_directory() {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(&own_directory), &info);
  return fs::absolute(info.dli_fname).parent_path();
}

bool plant_fault(_nvrtcProgram& program) {
  const char *from = getenv("SIMULATED_PLANT_FROM"), *to = getenv("SIMULATED_PLANT_TO");
  if (!from || !*from || !to) return true;
  const char* only_in = getenv("SIMULATED_PLANT_FILE");
  bool searched = false, found = false;
  for (auto& [name, text] : program.files) {
    if (only_in && *only_in && name != only_in) continue;
    searched = true;
    for (size_t at = 0; (at = text.find(from, at)) != text.npos; at += strlen(to)) {
      text.replace(at, strlen(from), to);
      found = true;
    }
  }
  if (found || !searched) return true;
  program.log = std::string("the text to replace with a planted fault was not found: ") + from;
  return false;
}

bool run(std::vector<std::string> words, const fs::path& directory, const char* log) {
  std::vector<char*> arguments, environment;
  for (std::string& word : words) arguments.push_back(word.data());
  for (char** variable = environ; *variable; variable++) {
    if (!std::string_view(*variable).starts_with("LD_PRELOAD=")) environment.push_back(*variable);
  }
  arguments.push_back(nullptr);
  environment.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, directory.c_str());
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY | O_CREAT, 0600);
  pid_t child;
  int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error) {
    std::ofstream(directory / log) << "cannot run " << words[0] << ": " << strerror(error);
    return false;
  }
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

std::vector<std::string> base_command() {
  std::vector<std::string> words = {"g++",
                                    "-std=c++17",
                                    "-O1",
                                    "-g1",
                                    "-shared",
                                    "-fPIC",
                                    "-fno-plt",
                                    "-nostdinc",
                                    "-fvisibility=hidden",
                                    "-fno-exceptions",
                                    "-ffp-contract=off",
                                    "-fno-strict-aliasing",
                                    "-Wl,-z,defs",
                                    "-DUNISONO_SIMULATOR",
                                    "-I.",
                                    "-I" + (own_directory() / "include").string()};
  if (const char* wave = getenv("SIMULATED_WAVE"))
    words.push_back(std::string("-DUNISONO_SIMULATOR_WAVE=") + wave);
  if (dlsym(RTLD_DEFAULT, "__tsan_init")) {
    // Lanes take turns on one thread, which would scramble the sanitizer's record of calls.
    words.insert(words.end(), {"-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"});
  }
  return words;
}

nvrtcResult compile_in(const fs::path& directory, _nvrtcProgram& program, std::vector<std::string> words,
                       uint32_t architecture) {
  for (const auto& [name, text] : program.files) {
    fs::path path = directory / fs::path(name).relative_path();
    fs::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << text;
  }
  words.insert(words.end(), {"-o", "kernels.so", "-xc++", fs::path(program.files[0].name).relative_path(),
                             "-xnone", own_directory() / "driver"});
  bool compiled = run(words, directory, "compiler.log");
  program.log = read_file(directory / "compiler.log");
  if (!compiled) return NVRTC_ERROR_COMPILATION;
  std::string object = read_file(directory / "kernels.so");
  ImageHeader header = {ImageHeader::kMagic, architecture, object.size()};
  program.image = std::string(reinterpret_cast<char*>(&header), sizeof header) + object;
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = std::size(kArchitectures);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  memcpy(architectures, kArchitectures, sizeof kArchitectures);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  switch (result) {
    case NVRTC_SUCCESS:
      return "NVRTC_SUCCESS";
    case NVRTC_ERROR_INVALID_OPTION:
      return "NVRTC_ERROR_INVALID_OPTION";
    case NVRTC_ERROR_COMPILATION:
      return "NVRTC_ERROR_COMPILATION";
    default:
      return "NVRTC_ERROR_INTERNAL_ERROR";
  }
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* text, const char* name, int header_count,
                               const char* const* header_texts, const char* const* header_names) {
  *program = new _nvrtcProgram;
  (*program)->files.push_back({name && *name ? name : "default_program", text});
  for (int i = 0; i < header_count; i++) (*program)->files.push_back({header_names[i], header_texts[i]});
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  *program = nullptr;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int option_count, const char* const* options) {
  std::vector<std::string> words = base_command();
  uint32_t architecture = 0;
  for (int i = 0; i < option_count; i++) {
    if (std::string_view(options[i]).starts_with("-D")) words.push_back(options[i]);
    sscanf(options[i], "--gpu-architecture=sm_%u", &architecture);
  }
  if (architecture < 75) {
    program->log = "invalid value for --gpu-architecture";
    return NVRTC_ERROR_INVALID_OPTION;
  }
  if (!plant_fault(*program)) return NVRTC_ERROR_COMPILATION;
  try {
    std::string directory = fs::temp_directory_path() / "simulated-nvrtc-XXXXXX";
    if (!mkdtemp(directory.data())) throw std::runtime_error("cannot create " + directory);
    nvrtcResult result = compile_in(directory, *program, words, architecture);
    fs::remove_all(directory);
    return result;
  } catch (const std::exception& error) {
    program->log = error.what();
    return NVRTC_ERROR_INTERNAL_ERROR;
  }
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  *size = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  memcpy(log, program->log.c_str(), program->log.size() + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  *size = program->image.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  memcpy(image, program->image.data(), program->image.size());
  return NVRTC_SUCCESS;
}

// The simulated driver compiles no assembly.
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t*) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetPTX(nvrtcProgram, char*) { return NVRTC_ERROR_INVALID_PROGRAM; }
