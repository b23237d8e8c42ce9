#ifndef NYBBLE_MODELS_ARCHITECTURES_KEYS_H_
#define NYBBLE_MODELS_ARCHITECTURES_KEYS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/metadata.h"

namespace nybble::models {

// The keys of one architecture in a GGUF file. One with no fallback is required. It remembers those
// that were asked for, so that none goes unheeded.
class Keys {
 public:
  Keys(const Metadata& metadata, std::string_view architecture)
      : metadata_(metadata), prefix_(std::string(architecture) + ".") {}

  // It fits an int, so that the product of two cannot overflow.
  absl::StatusOr<int> Size(const char* name, std::optional<std::int64_t> fallback = {},
                           int least = 1);
  // A stored zero also means the fallback, if there is one.
  absl::StatusOr<float> Positive(const char* name, std::optional<float> fallback = {});
  absl::StatusOr<std::string_view> Text(const char* name, std::string_view fallback);
  absl::StatusOr<bool> Flag(const char* name, bool fallback);

  // For a key that cannot change the arithmetic.
  void Ignore(const char* name) { Take(name); }
  // For a key that is built for one value only. It may be missing, or that value for each layer.
  absl::Status Require(const char* name, double value);
  // Unimplemented for the first key that is switched on and was not asked for.
  absl::Status RefuseOthers() const;

 private:
  // Returns the whole key.
  const std::string& Take(const char* name) { return *taken_.insert(prefix_ + name).first; }

  const Metadata& metadata_;
  std::string prefix_;
  std::set<std::string, std::less<>> taken_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ARCHITECTURES_KEYS_H_
