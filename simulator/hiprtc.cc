// A stand-in for hipRTC, which hands its programs to the one for NVRTC.
#include <hip/hiprtc.h>
#include <nvrtc.h>

#include <string>
#include <vector>

namespace {

hiprtcResult in_hip(nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return HIPRTC_SUCCESS;
  return result == NVRTC_ERROR_COMPILATION ? HIPRTC_ERROR_COMPILATION : HIPRTC_ERROR_INVALID_OPTION;
}

}  // namespace

hiprtcResult hiprtcVersion(int* major, int* minor) {
  *major = 9;
  *minor = 0;
  return HIPRTC_SUCCESS;
}

const char* hiprtcGetErrorString(hiprtcResult result) {
  return result == HIPRTC_ERROR_COMPILATION ? "HIPRTC_ERROR_COMPILATION" : "HIPRTC_ERROR_INVALID_OPTION";
}

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* text, const char* name, int header_count,
                                 const char** texts, const char** names) {
  return in_hip(nvrtcCreateProgram((nvrtcProgram*)program, text, name, header_count, texts, names));
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) {
  return in_hip(nvrtcDestroyProgram((nvrtcProgram*)program));
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int option_count, const char** options) {
  const std::string prefix = "--offload-arch=gfx";
  std::vector<std::string> words = {"-DUNISONO_SIMULATOR_HIP"};
  for (const std::string& option : std::vector<std::string>(options, options + option_count)) {
    words.push_back(option);
    if (!option.starts_with(prefix)) continue;
    const std::string processor = option.substr(prefix.size());
    words.push_back("-D__gfx" + processor + "__");
    words.push_back("--gpu-architecture=sm_" + std::to_string(stoul(processor, nullptr, 16)));
  }
  std::vector<const char*> pointers;
  for (const std::string& word : words) pointers.push_back(word.c_str());
  return in_hip(nvrtcCompileProgram(nvrtcProgram(program), pointers.size(), pointers.data()));
}

hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t* size) {
  return in_hip(nvrtcGetProgramLogSize(nvrtcProgram(program), size));
}

hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char* log) {
  return in_hip(nvrtcGetProgramLog(nvrtcProgram(program), log));
}

hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t* size) {
  return in_hip(nvrtcGetCUBINSize(nvrtcProgram(program), size));
}

hiprtcResult hiprtcGetCode(hiprtcProgram program, char* image) {
  return in_hip(nvrtcGetCUBIN(nvrtcProgram(program), image));
}
