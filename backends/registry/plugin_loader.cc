#include "backends/registry/plugin_loader.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "nybble/plugin.h"

namespace nybble {
namespace {

std::string FindCoreFolder() {
  Dl_info info = {};
  if (dladdr(reinterpret_cast<void*>(&FindCoreFolder), &info) == 0) return "";
  std::error_code error;
  return std::filesystem::canonical(info.dli_fname, error).parent_path();
}

// Found as the library loads: its path may be relative to a working directory that later changes.
const std::string* const kCoreFolder = new std::string(FindCoreFolder());

std::vector<std::string> FoldersOnPath() {
  std::vector<std::string> folders;
  if (const char* path = secure_getenv("NYBBLE_BACKEND_PATH")) folders = absl::StrSplit(path, ':');
  // A relative entry would let the working directory choose what code runs.
  std::erase_if(folders, [](const std::string& folder) { return !folder.starts_with('/'); });
  return folders;
}

absl::StatusOr<BackendFactory> Open(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr) return NotFound("cannot load %s: %s", path, dlerror());
  const auto get_plugin =
      reinterpret_cast<decltype(&NybbleGetPlugin)>(dlsym(library, "NybbleGetPlugin"));
  if (get_plugin == nullptr) return Unavailable("%s is not a Nybble plug-in", path);
  const NybblePlugin* plugin = get_plugin();
  if (std::string_view(plugin->build_id) != NYBBLE_BUILD_ID) {
    return Unavailable("%s is from another build (%s) than this library (%s)", path,
                       plugin->build_id, NYBBLE_BUILD_ID);
  }
  BackendFactory factory;
  plugin->make_factory(&factory);
  if (!factory.create) return Unavailable("the factory of %s has no create function", path);
  return factory;
}

}  // namespace

std::set<std::string> PluginsOnPath() {
  std::set<std::string> names;
  for (const std::string& folder : FoldersOnPath()) {
    std::error_code error;
    for (std::filesystem::directory_iterator file(folder, error), end; file != end;
         file.increment(error)) {
      constexpr std::string_view kPrefix = "libnybble-";
      const std::string stem = file->path().stem();
      if (stem.starts_with(kPrefix) && file->path().extension() == ".so")
        names.insert(stem.substr(kPrefix.size()));
    }
  }
  // Nybble's own libraries, which are no backends.
  for (const char* name : {"mpi", "testing", "ggml-peer"}) names.erase(name);
  return names;
}

absl::StatusOr<BackendFactory> LoadPlugin(std::string_view backend) {
  const std::string file = absl::StrFormat("libnybble-%s.so", backend);
  std::vector<std::string> folders = FoldersOnPath();
  if (!kCoreFolder->empty()) folders.push_back(*kCoreFolder);
  for (const std::string& folder : folders) {
    const std::filesystem::path path = std::filesystem::path(folder) / file;
    if (std::error_code error; std::filesystem::exists(path, error)) return Open(path);
  }
  return NotFound("this build has no %s plug-in: %s is not in %s", backend, file,
                  absl::StrJoin(folders, " or "));
}

}  // namespace nybble
