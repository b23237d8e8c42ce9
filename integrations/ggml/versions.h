#ifndef NYBBLE_INTEGRATIONS_GGML_VERSIONS_H_
#define NYBBLE_INTEGRATIONS_GGML_VERSIONS_H_

#include <string_view>

#include "absl/status/status.h"
#include "base/status.h"

namespace nybble::ggml {

// As ggml reports them. A commit may be shortened or end in "-dirty", and is "unknown" without git.
struct Version {
  std::string_view number;
  std::string_view commit;
};

// ggml's private structs change more often than the number that it checks itself.
inline absl::Status CheckSameVersion(const Version& built_for, const Version& running) {
  const std::string_view commit = running.commit.substr(0, running.commit.find("-dirty"));
  if (built_for.number == running.number && !commit.empty() &&
      built_for.commit.starts_with(commit)) {
    return absl::OkStatus();
  }
  return FailedPrecondition(
      "the plug-in was built for ggml %s (commit %s), but this program has %s (commit %s): "
      "configure and build both from one llama.cpp tree",
      built_for.number, built_for.commit, running.number, running.commit);
}

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_VERSIONS_H_
