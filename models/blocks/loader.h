#ifndef NYBBLE_MODELS_BLOCKS_LOADER_H_
#define NYBBLE_MODELS_BLOCKS_LOADER_H_

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/checkpoints/checkpoint.h"
#include "nybble/compute_backend.h"

namespace nybble::models {

// Told how much of some work is done, on the thread that asked for the work.
using ProgressFunction = std::function<void(std::int64_t done, std::int64_t total)>;

enum class Side : std::uint8_t { kDevice, kHost };

// What a model has on one side. Blocks point into it, and moving it moves no element.
struct DeviceTensors {
  std::deque<Weights> matrices;
  std::deque<TensorView> vectors;
  Buffer memory;  // What the vectors borrow.
};

// Hands out a checkpoint's tensors by name and shape, and brings them to a device. The first
// failure is kept for `Finish`, and from then on every result is empty or null.
class Loader {
 public:
  explicit Loader(const TensorMap& tensors) : tensors_(tensors) {}

  // Null if there is none.
  const WeightsInfo* Find(const std::string& name) const;
  // A vector is one row.
  std::optional<WeightsSource> Take(const std::string& name, std::int64_t rows,
                                    std::int64_t columns, std::int64_t experts = 1);
  std::vector<float> TakeFloats(const std::string& name, std::int64_t rows, std::int64_t columns);
  // For a tensor that a file may hold, and that the model does not use.
  void Skip(const std::string& name) { taken_.insert(name); }

  // What these point at is set by `Finish`, and lives as long as its result.
  const Weights* Pack(Side side, const std::optional<WeightsSource>& source);
  const TensorView* Upload(Side side, const std::vector<float>& values, std::int64_t rows = 1);

  bool ok() const { return status_.ok(); }
  void Fail(const absl::Status& status) { status_.Update(status); }
  template <typename T>
  std::optional<T> Check(absl::StatusOr<T> result) {
    Fail(result.status());
    return ok() ? std::optional(*std::move(result)) : std::nullopt;
  }

  // Also refuses a checkpoint with a tensor left over, since its model is not the one that would
  // run.
  absl::Status Verdict() const;
  // Both arrays are by side. A side that was given nothing needs no backend.
  absl::StatusOr<std::array<DeviceTensors, 2>> Finish(std::array<ComputeBackend*, 2> backends,
                                                      const ProgressFunction& progress) &&;

 private:
  struct Pending {
    std::vector<WeightsSource> sources;  // One for each of the result's matrices.
    // By their rows and bytes, so that layers share what is equal, such as RoPE's divisors.
    std::map<std::pair<std::int64_t, std::string>, TensorView*> vectors;
    DeviceTensors result;

    absl::Status UploadVectors(ComputeBackend& backend);
  };

  const TensorMap& tensors_;
  std::set<std::string> taken_;
  std::array<Pending, 2> pending_;
  absl::Status status_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_LOADER_H_
