#include "models/engine/placement.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "models/engine/cache_size.h"
#include "models/keys.h"

namespace nybble::models {
namespace {

// The bytes of the parts that can be placed apart, as one backend packs them.
struct Parts {
  std::int64_t input = 0;
  std::int64_t output = 0;
  std::int64_t tied_output = 0;  // What the device needs of the input if that is not there.
  std::int64_t vocabulary_size = 0;
  std::vector<std::int64_t> experts = {};  // By layer.
  std::vector<std::int64_t> rest = {};

  static Parts Of(const ComputeBackend& backend, const Checkpoint& checkpoint) {
    Parts parts;
    const std::int64_t layers = std::ssize(checkpoint.config.layers);
    parts.experts.resize(layers);
    parts.rest.resize(layers);
    for (const auto& [name, source] : checkpoint.tensors) {
      // Loading names what cannot be packed.
      const std::int64_t bytes =
          RoundUp(backend.PackedLayoutOf(source.info()).value_or(PackedLayout()).total_bytes,
                  Buffer::kAlignment);
      const int layer = name.starts_with("blk.") ? LeadingNumber(name.substr(4)).value_or(-1) : -1;
      if (layer >= 0 && layer < layers) {
        (name.find("_exps.") != std::string::npos ? parts.experts : parts.rest)[layer] += bytes;
      } else {
        (name.starts_with("output") ? parts.output : parts.input) += bytes;
      }
      if (name != "token_embd.weight") continue;
      parts.vocabulary_size = source.info().outputs;
      if (!checkpoint.tensors.contains("output.weight")) parts.tied_output = bytes;
    }
    return parts;
  }

  // Those of the layers that a placement leaves on the host, or else of the others.
  std::int64_t InLayers(const Placement& placement, bool on_host) const {
    std::int64_t bytes = 0;
    for (int layer = 0; layer < std::ssize(rest); ++layer) {
      if ((layer < placement.host_layers) == on_host) bytes += rest[layer];
      if ((layer < placement.host_expert_layers) == on_host) bytes += experts[layer];
    }
    return bytes;
  }
};

// The last layer stays on the device, and so does one whose cache a later layer reads.
int MostHostLayers(const Config& config) {
  int most = static_cast<int>(config.layers.size()) - 1;
  for (const LayerConfig& layer : config.layers)
    most = std::min(most, layer.cache_owner.value_or(most));
  return most;
}

// Returns false if nothing more can go to the host.
bool MoveMore(const Config& config, Placement& placement) {
  if (config.experts.count != 0 && placement.host_expert_layers < std::ssize(config.layers)) {
    ++placement.host_expert_layers;
    return true;
  }
  if (placement.host_layers == MostHostLayers(config)) return false;
  ++placement.host_layers;
  return true;
}

// What a limit leaves once the driver has its share: its context, and the kernels that it has yet
// to load. The context cannot be told from other programs' memory, so only so much of what is in
// use counts. A limit that the driver alone would nearly fill could never be met, and keeps a part.
std::int64_t WithoutDriver(std::int64_t limit_bytes, std::int64_t used_bytes) {
  constexpr std::int64_t kLargestContext = 768 << 20;
  constexpr std::int64_t kKernelBytes = 128 << 20;
  constexpr std::int64_t kAlwaysLeft = 256 << 20;
  const std::int64_t driver =
      std::clamp<std::int64_t>(used_bytes, 0, kLargestContext) + kKernelBytes;
  return std::max(limit_bytes - driver, std::min(limit_bytes, kAlwaysLeft));
}

// What an engine takes for its draft model, beside the weights.
double DraftBytes(const Model& draft, std::int64_t tokens, const EngineOptions& engine) {
  const TokenBytes bytes =
      TokenBytes::Of(draft.config, 0, std::ssize(draft.layers), engine.cache_type);
  return bytes.Times({tokens, tokens}) +
         static_cast<double>(WorkingBytes(draft.config, draft.vocabulary_size(), engine));
}

}  // namespace

absl::StatusOr<Placement> Place(const ComputeBackend& backend, const ComputeBackend* host,
                                const Checkpoint& checkpoint, std::int64_t limit_bytes,
                                const EngineOptions& engine, const Model* draft) {
  const Config& config = checkpoint.config;
  const int layers = static_cast<int>(config.layers.size());
  const Parts parts = Parts::Of(backend, checkpoint);
  Placement whole;
  whole.device_bytes = parts.input + parts.output + parts.InLayers(whole, /*on_host=*/false);
  if (host == nullptr && limit_bytes == 0) return whole;

  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t free_bytes, FreeBytesOf(backend));
  limit_bytes = WithoutDriver(limit_bytes, backend.Describe().memory_bytes - free_bytes);
  whole.limit_bytes = limit_bytes;
  // A driver rounds each allocation up, and loads kernels as they are first used.
  auto room = static_cast<double>(free_bytes - std::min<std::int64_t>(free_bytes / 16, 1 << 30));
  const CacheTokens tokens = LeastCache(config, engine);
  if (draft != nullptr) room = std::max(0.0, room - DraftBytes(*draft, tokens.global, engine));
  if (limit_bytes != 0) room = std::min(room, static_cast<double>(limit_bytes));
  const auto working = static_cast<double>(WorkingBytes(config, parts.vocabulary_size, engine));
  const auto cache_of = [&](int first, int end) {
    return TokenBytes::Of(config, first, end, engine.cache_type).Times(tokens);
  };
  const auto fits = [&](const Placement& each) {
    return static_cast<double>(each.device_bytes) + cache_of(each.host_layers, layers) + working <=
           room;
  };

  Placement placement = whole;
  for (bool has_moved_input = false; host != nullptr && !fits(placement); has_moved_input = true) {
    if (has_moved_input && !MoveMore(config, placement)) break;
    placement.device_bytes =
        parts.output + parts.tied_output + parts.InLayers(placement, /*on_host=*/false);
  }
  if (!fits(placement)) {
    // An engine that asks for less may still find room.
    if (limit_bytes == 0 && whole.device_bytes < free_bytes) return whole;
    const double cache = cache_of(placement.host_layers, layers);
    return ResourceExhausted(
        "the device must hold %.1f of the model's %.1f MiB, %.1f MiB of cache for %d tokens and "
        "%.1f MiB to work in, but it has room for %.1f MiB",
        Mebibytes(placement.device_bytes), Mebibytes(whole.device_bytes), Mebibytes(cache),
        tokens.global, Mebibytes(working), Mebibytes(room));
  }
  if (fits(whole)) return whole;

  const Parts there = Parts::Of(*host, checkpoint);
  placement.host_bytes = there.input + there.InLayers(placement, /*on_host=*/true);
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t host_room, FreeBytesOf(*host));
  if (placement.host_bytes <= host_room) return placement;
  return ResourceExhausted(
      "the device has room for %.1f of the model's %.1f MiB, and the host has %.1f MiB free for "
      "the other %.1f",
      Mebibytes(placement.device_bytes), Mebibytes(whole.device_bytes), Mebibytes(host_room),
      Mebibytes(placement.host_bytes));
}

}  // namespace nybble::models
