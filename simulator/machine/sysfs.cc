// Preloaded, it leads from a PCI address to the made-up tree of devices in SIMULATED_SYSFS.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

char* realpath(const char* path, char* resolved) noexcept {
  constexpr char kDevices[] = "/sys/bus/pci/devices/";
  char moved[4096];
  const char* root = getenv("SIMULATED_SYSFS");
  if (root && strncmp(path, kDevices, strlen(kDevices)) == 0) {
    snprintf(moved, sizeof moved, "%s/%s", root, path + strlen(kDevices));
    path = moved;
  }
  return reinterpret_cast<decltype(&realpath)>(dlsym(RTLD_NEXT, "realpath"))(path, resolved);
}
