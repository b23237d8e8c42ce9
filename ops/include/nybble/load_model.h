#ifndef NYBBLE_LOAD_MODEL_H_
#define NYBBLE_LOAD_MODEL_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/compute_backend.h"
#include "nybble/export.h"
#include "nybble/model_file.h"
#include "nybble/weights.h"

namespace nybble {

struct LoadProgress {
  std::string_view tensor = {};  // The one that has just been packed.
  std::int64_t tensors_done = 0;
  std::int64_t tensors_total = 0;
  std::int64_t bytes_done = 0;  // As the files count them.
  std::int64_t bytes_total = 0;
};

// Both functions are called on the thread that calls `LoadModel`.
struct LoadOptions {
  // Which tensors to load. By default, all for which `HoldsWeights` is true.
  std::function<bool(const TensorInfo&)> filter = {};
  // Called after each tensor. Returning false ends the load with Cancelled.
  std::function<bool(const LoadProgress&)> progress = {};
  std::string name_prefix = {};  // Keeps two models apart in one cache.
  int threads = 0;               // How many tensors are packed at once. Zero chooses.
};

// False for tensors that are empty, or that hold indices or masks (I64 and BOOL).
NYBBLE_API bool HoldsWeights(const TensorInfo& tensor);

// Packs a model's tensors and caches each under its name: all of them, or after a failure none.
// Returns them in the order of the files.
NYBBLE_API absl::StatusOr<std::vector<Weights>> LoadModel(ComputeBackend& backend,
                                                          const ModelFile& model,
                                                          const LoadOptions& options = {});

// The same without the cache, so that the weights live only as long as the handles.
NYBBLE_API absl::StatusOr<std::vector<Weights>> PackModel(ComputeBackend& backend,
                                                          const ModelFile& model,
                                                          const LoadOptions& options = {});
// The same for any sources, under their own names and in their order. It does not use `filter`.
NYBBLE_API absl::StatusOr<std::vector<Weights>> PackSources(ComputeBackend& backend,
                                                            std::vector<WeightsSource> sources,
                                                            const LoadOptions& options = {});

}  // namespace nybble

#endif  // NYBBLE_LOAD_MODEL_H_
