#ifndef NYBBLE_MODELS_KEYS_H_
#define NYBBLE_MODELS_KEYS_H_

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/metadata.h"

namespace nybble::models {

// The keys that start with some prefix, in a GGUF or JSON file. One with no fallback is required.
// The first failure is kept, and a read that fails gives a harmless value, so only the end of a run
// of reads needs a check. It remembers the keys that were asked for, so that none goes unheeded.
class Keys {
 public:
  // The metadata must outlive it. `null_keys` are as `ReadJsonMetadata` gives them.
  Keys(const Metadata& metadata, std::string prefix, std::vector<std::string> null_keys = {});

  // The keys under `name`. They share this object's status.
  Keys Within(std::string_view name) const;
  // The objects of the array `name`.
  std::vector<Keys> Objects(std::string_view name) const;
  // The names of all its keys, less the prefix.
  std::vector<std::string> Names() const;
  bool Has(std::string_view name) const;
  bool HasAny() const;
  // Every read takes such a key for a missing one.
  bool IsNull(std::string_view name) const;
  std::string WholeKey(std::string_view name) const { return prefix_ + std::string(name); }

  // It fits an int, so that the product of two cannot overflow.
  int Size(std::string_view name, std::optional<std::int64_t> fallback = {}, int least = 1);
  // One for each layer. A single number stands for them all.
  std::vector<int> Sizes(std::string_view name, int layers, std::optional<int> fallback = {},
                         int least = 1);
  // A stored zero also means the fallback, if there is one.
  float Positive(std::string_view name, std::optional<float> fallback = {});
  std::string Text(std::string_view name, std::optional<std::string_view> fallback = {});
  bool Flag(std::string_view name, bool fallback);
  // These two are empty for a missing key. A single number is a list of one.
  std::vector<double> Numbers(std::string_view name);
  std::vector<std::string> Texts(std::string_view name);
  // Null for a missing key.
  const MetadataValue* Find(std::string_view name);

  // Gives a key the value that it has where a file leaves it out.
  void Assume(std::string_view name, MetadataValue value);
  // The same, but a key that is null gets none. transformers then works it out, or does without.
  void AssumeSizes(std::initializer_list<std::pair<std::string_view, std::int64_t>> sizes);
  // For a key that cannot change the result.
  void Ignore(std::string_view name) { Take(name); }
  // For a key that is built for one value only. It may be missing, or that value for each layer.
  void Require(std::string_view name, double value);
  // Unimplemented if the key is switched on.
  void Refuse(std::string_view name);
  // The same for every key that was not asked for.
  void RefuseOthers();

  void Fail(const absl::Status& status) { state_->status.Update(status); }
  const absl::Status& status() const { return state_->status; }

 private:
  struct State {
    const Metadata* stored;
    std::vector<std::string> null_keys;  // Sorted.
    Metadata assumed = {};
    std::set<std::string, std::less<>> taken = {};
    absl::Status status = {};
  };

  // Returns the whole key.
  const std::string& Take(std::string_view name);
  const Metadata& HolderOf(std::string_view key) const;
  template <typename T>
  T ValueOr(const absl::StatusOr<T>& value, T harmless);

  std::shared_ptr<State> state_;
  std::string prefix_;
};

// The number before the first dot of a name such as "12.content", if there is one.
std::optional<int> LeadingNumber(std::string_view name);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_KEYS_H_
