#ifndef NYBBLE_BACKENDS_CUDA_TARGETS_H_
#define NYBBLE_BACKENDS_CUDA_TARGETS_H_

#include <charconv>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace nybble::cuda {

// `capability` is 90 for sm_90. Machine code runs on later chips of its major version, and PTX on
// all later chips. The suffix "f" ties either to that version, and "a" to one chip.
inline bool RunsOn(std::string_view target, int capability) {
  int number = 0;
  const std::string_view digits = target.substr(target.find('_') + 1);
  std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (target.ends_with('a')) return capability == number;
  const bool crosses_versions = target.starts_with("compute") && !target.ends_with('f');
  return capability >= number && (crosses_versions || capability / 10 == number / 10);
}

// `targets` have commas between them.
inline absl::Status CheckCompiledFor(int capability, std::string_view targets) {
  const std::vector<std::string> names = absl::StrSplit(std::string(targets), ',');
  for (const std::string& name : names) {
    if (RunsOn(name, capability)) return absl::OkStatus();
  }
  return Unavailable(
      "this build is for %s, and the chip is sm_%d: configure with -Dnvidia_targets=sm_%d%s",
      targets, capability, capability, capability == 90 ? "a" : "");
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_TARGETS_H_
