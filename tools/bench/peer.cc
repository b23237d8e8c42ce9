#include "tools/bench/peer.h"

#include <dlfcn.h>

#include <filesystem>
#include <system_error>

#include "base/status.h"

namespace nybble::bench {

absl::StatusOr<std::unique_ptr<Peer>> LoadGgmlPeer(const DeviceDescription& device) {
  std::error_code error;
  const std::filesystem::path command = std::filesystem::read_symlink("/proc/self/exe", error);
  const std::filesystem::path path = command.parent_path() / "bench" / "libnybble-ggml-peer.so";
  if (error || !std::filesystem::exists(path, error)) {
    return Unavailable("not in this build (configure with -Dggml_prefix=...)");
  }
  // It is never unloaded: ggml's threads may outlive its backends.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* create = module != nullptr ? dlsym(module, "NybbleCreatePeer") : nullptr;
  if (create == nullptr) return Unavailable("%s", dlerror());  // NOLINT(concurrency-mt-unsafe)
  absl::StatusOr<std::unique_ptr<Peer>> peer;
  reinterpret_cast<decltype(&NybbleCreatePeer)>(create)(device, peer);
  return peer;
}

}  // namespace nybble::bench
