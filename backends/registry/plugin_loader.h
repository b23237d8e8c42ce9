#ifndef NYBBLE_BACKENDS_REGISTRY_PLUGIN_LOADER_H_
#define NYBBLE_BACKENDS_REGISTRY_PLUGIN_LOADER_H_

#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "nybble/backend_factory.h"

namespace nybble {

// The NAME of each libnybble-NAME.so in the folders of NYBBLE_BACKEND_PATH.
std::set<std::string> PluginsOnPath();

// Loads libnybble-BACKEND.so from the absolute folders in NYBBLE_BACKEND_PATH, or else from beside
// the core library. A plug-in is never unloaded, so loading it again costs little. NotFound if it
// is not there, or needs a library that is not.
absl::StatusOr<BackendFactory> LoadPlugin(std::string_view backend);

}  // namespace nybble

#endif  // NYBBLE_BACKENDS_REGISTRY_PLUGIN_LOADER_H_
