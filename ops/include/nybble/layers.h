// Whole feed-forward layers. Each is a few operations on one stream with no wait on the host, so it
// can be captured. See docs/layers.md.

#ifndef NYBBLE_LAYERS_H_
#define NYBBLE_LAYERS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/export.h"
#include "nybble/operations.h"
#include "nybble/stream.h"

namespace nybble {

// y = (activation(h G^T) * (h U^T)) D^T, where h is x or its norm. y may be the identical view of
// x, which with `accumulate` makes it a residual block.
struct GatedMlp {
  Weights gate = {};  // G, of H outputs and K inputs. If it is empty, `up` is G and then U.
  Weights up = {};    // U, the same shape
  Weights down = {};  // D, of N outputs and H inputs
  TensorView x = {};  // [T, K]
  TensorView y = {};  // [T, N]
  std::optional<Normalization> norm = {};
  Activation activation = Activation::kSilu;
  bool accumulate = false;  // Adds the result to y.
  Precision precision = Precision::kDefault;
  bool batch_invariant = false;
};
template <>
inline constexpr auto kTable<GatedMlp> = Table{
    "GatedMlp",
    Member("gate", &GatedMlp::gate),
    Member("up", &GatedMlp::up),
    Member("down", &GatedMlp::down),
    Member("x", &GatedMlp::x, Role::kElementwise),
    Member("y", &GatedMlp::y, Role::kWritten),
    Member("norm", &GatedMlp::norm),
    Member("activation", &GatedMlp::activation),
    Member("accumulate", &GatedMlp::accumulate),
    Member("precision", &GatedMlp::precision),
    Member("batch_invariant", &GatedMlp::batch_invariant),
};

// Each token's weighted sum over the gated MLPs that `Route` chooses from the logits h R^T.
struct MixtureOfExperts {
  Weights router = {};  // R, of E outputs and K inputs
  int top = 1;
  bool renormalize = true;
  GatedMlp experts = {};  // Its weights are stacks, and its other fields are the whole layer's.
  // As in `GroupedLinear`. An absent expert keeps its share of the softmax, and adds nothing.
  std::optional<TensorView> expert_places = {};
};
template <>
inline constexpr auto kTable<MixtureOfExperts> = Table{
    "MixtureOfExperts",
    Member("router", &MixtureOfExperts::router),
    Member("top", &MixtureOfExperts::top),
    Member("renormalize", &MixtureOfExperts::renormalize),
    Member("experts", &MixtureOfExperts::experts),
    Member("expert_places", &MixtureOfExperts::expert_places, Role::kRead),
};

// A workspace holds the values between a layer's operations, in f32 or, if x is, in bf16. It is
// device memory of at least this size at a multiple of `Buffer::kAlignment`, and must outlive the
// work. Layers on one stream can share it.
NYBBLE_API absl::StatusOr<std::int64_t> WorkspaceBytes(const GatedMlp& layer);
NYBBLE_API absl::StatusOr<std::int64_t> WorkspaceBytes(const MixtureOfExperts& layer);

// Validates the layer and grows the stream's scratch for it, as a capture needs beforehand.
NYBBLE_API absl::Status ReserveLayer(Stream& stream, const GatedMlp& layer,
                                     std::span<std::byte> workspace);
NYBBLE_API absl::Status ReserveLayer(Stream& stream, const MixtureOfExperts& layer,
                                     std::span<std::byte> workspace);

// Does the same, and then queues the layer. Only its last operation writes y.
NYBBLE_API absl::Status RunLayer(Stream& stream, const GatedMlp& layer,
                                 std::span<std::byte> workspace);
NYBBLE_API absl::Status RunLayer(Stream& stream, const MixtureOfExperts& layer,
                                 std::span<std::byte> workspace);

}  // namespace nybble

#endif  // NYBBLE_LAYERS_H_
