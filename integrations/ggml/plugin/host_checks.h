#ifndef NYBBLE_INTEGRATIONS_GGML_PLUGIN_HOST_CHECKS_H_
#define NYBBLE_INTEGRATIONS_GGML_PLUGIN_HOST_CHECKS_H_

#include "absl/status/status.h"

namespace nybble::ggml {

// OK if the ggml that loaded the plug-in is the one that it was built for, and can share threads.
absl::Status CheckHost();

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_PLUGIN_HOST_CHECKS_H_
