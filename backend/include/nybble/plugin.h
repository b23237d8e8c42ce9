// A backend in a library of its own. `CreateBackend("NAME")` finds libnybble-NAME.so in the folders
// of NYBBLE_BACKEND_PATH.

#ifndef NYBBLE_PLUGIN_H_
#define NYBBLE_PLUGIN_H_

#include "absl/base/config.h"
#include "nybble/backend_factory.h"
#include "nybble/export.h"
#include "nybble/version.h"

#define NYBBLE_QUOTE_TOKENS(text) #text
#define NYBBLE_QUOTE(text) NYBBLE_QUOTE_TOKENS(text)

// What must be equal on both sides before a C++ type may cross.
#define NYBBLE_BUILD_ID \
  "Nybble " NYBBLE_VERSION ", Abseil " NYBBLE_QUOTE(ABSL_LTS_RELEASE_VERSION) ", C++ " __VERSION__

extern "C" {

// This layout never changes, so that any core can read any plug-in's build id.
struct NybblePlugin {
  const char* build_id;
  void (*make_factory)(nybble::BackendFactory* factory);
};

// A plug-in's one export.
NYBBLE_API const NybblePlugin* NybbleGetPlugin();

}  // extern "C"

// Defines that export, outside any namespace. `make` is a function that returns a `BackendFactory`.
#define NYBBLE_PLUGIN(make)                                                                       \
  const NybblePlugin* NybbleGetPlugin() {                                                         \
    static constexpr NybblePlugin kPlugin = {NYBBLE_BUILD_ID,                                     \
                                             [](nybble::BackendFactory* to) { *to = (make)(); }}; \
    return &kPlugin;                                                                              \
  }

#endif  // NYBBLE_PLUGIN_H_
