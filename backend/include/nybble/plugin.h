// The boundary between the core library and a backend's plug-in.

#ifndef NYBBLE_BACKEND_PLUGIN_H_
#define NYBBLE_BACKEND_PLUGIN_H_

#include "absl/base/config.h"
#include "nybble/backend_factory.h"
#include "nybble/export.h"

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

#endif  // NYBBLE_BACKEND_PLUGIN_H_
