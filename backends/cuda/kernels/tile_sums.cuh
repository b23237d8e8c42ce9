// Takes a warp's sums for one strip from the tensor cores' order to y.
//
// In registers, lane 4r + c holds rows r and r + 8 for slots 2c and 2c + 1 of every 8. They cross
// shared memory in passes of 16 slots, after which a lane holds 8 neighbouring outputs of one slot.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_TILE_SUMS_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_TILE_SUMS_CUH_

#include <cstdint>

#include "backends/cuda/kernels/cuda_math.cuh"
#include "backends/cuda/tiles.h"
#include "backends/gpu/kernels/epilogue.cuh"
#include "backends/gpu/kernels/routing.cuh"

namespace nybble::cuda {

inline constexpr int kSumsPerPass = 8;  // In each lane.

NYBBLE_DEVICE std::uint32_t WeightMagnitude(const gpu::PackedMatrix& weights, int place) {
  return *reinterpret_cast<const std::uint32_t*>(weights.Expert(place));
}
NYBBLE_DEVICE gpu::RangeScale WeightRange(const gpu::PackedMatrix& weights, int place) {
  return gpu::RangeScale::For(WeightMagnitude(weights, place));
}

// The part of K, in tiles, that one of several splits sums.
struct TileRange {
  int begin;
  int end;

  static NYBBLE_DEVICE TileRange OfSplit(const gpu::PackedMatrix& weights, unsigned split,
                                         unsigned splits) {
    return {static_cast<int>(weights.tiles_per_strip * split / splits),
            static_cast<int>(weights.tiles_per_strip * (split + 1) / splits)};
  }
};

// Where a lane's sum number `i` belongs in its strip.
NYBBLE_DEVICE int SlotOfSum(int i, int lane) { return i / 4 * 8 + (lane & 3) * 2 + i % 2; }
NYBBLE_DEVICE int RowOfSum(int i, int lane) { return (lane >> 2) + i % 4 / 2 * 8; }

// Turns one pass's sums around. `lines` is the warp's own kSumsPassBytes.
NYBBLE_DEVICE gpu::Octet Transpose(const gpu::Octet& sums, int lane, float* lines) {
  __syncwarp();
  NYBBLE_UNROLL
  for (int i = 0; i < kSumsPerPass; ++i)
    lines[SlotOfSum(i, lane) * kSumsLineFloats + RowOfSum(i, lane)] = sums.values[i];
  __syncwarp();
  return gpu::LoadVectors<CudaMath>(lines + (lane >> 1) * kSumsLineFloats + (lane & 1) * 8,
                                    DType::kF32);
}

// A pass's sums, for a constant `pass`.
NYBBLE_DEVICE gpu::Octet PassOf(const float* sums, int pass) {
  gpu::Octet octet;
  NYBBLE_UNROLL
  for (int i = 0; i < kSumsPerPass; ++i) octet.values[i] = sums[pass * kSumsPerPass + i];
  return octet;
}

// A lane's part of a parcel is two vectors, half a parcel apart.
NYBBLE_DEVICE gpu::Octet LoadParcel(const std::uint8_t* parcel, int lane) {
  const auto* vectors = reinterpret_cast<const gpu::Vector*>(parcel) + lane;
  return gpu::Widen<CudaMath>({vectors[0], vectors[gpu::kLanes]}, DType::kF32);
}
NYBBLE_DEVICE void StoreParcel(std::uint8_t* parcel, int lane, const float* sums) {
  auto* vectors = reinterpret_cast<float4*>(parcel) + lane;
  vectors[0] = {sums[0], sums[1], sums[2], sums[3]};
  vectors[gpu::kLanes] = {sums[4], sums[5], sums[6], sums[7]};
}

// Where a slot's outputs go. Finding it only loads, so that other work can hide the latency.
struct SlotOutput {
  int row;
  float scale;

  static NYBBLE_DEVICE SlotOutput Find(const gpu::Product& product, int slot, bool exists) {
    const std::int32_t* rows = product.routing.destination_rows;
    SlotOutput output = {exists ? slot : gpu::kNoRow, 1};
    if (exists && rows != nullptr) output.row = rows[slot];
    if (exists && product.slot_scales != nullptr) output.scale = product.slot_scales[slot];
    return output;
  }

  NYBBLE_DEVICE bool IsValid(const gpu::Product& product) const {
    return row >= 0 && row < product.y.rows && !(scale < 0);
  }
};

// In a gated product, a warp with a strip of the gate passes its values to the warp with the same
// strip of the weights.
struct Pairing {
  int barrier = 0;
  bool is_gate = false;
  float* gate_lines = nullptr;
};

// Finishes a batch's outputs for one strip. With only two warps on a scheduler, nothing hides a
// branch or a load, so the usual case decides everything once and then runs straight through.
class StripWriter {
 public:
  NYBBLE_DEVICE StripWriter(const gpu::Product& product, const gpu::Batch& batch, int strip,
                            float weight_scale, int lane, float* lines, Pairing pairing = {})
      : product_(product),
        batch_(batch),
        pairing_(pairing),
        lane_(lane),
        lines_(lines),
        weight_scale_(weight_scale),
        output_(strip * gpu::kStripRows + (lane & 1) * gpu::Octet::kSize) {}

  // Writes at most `kMost` passes from `first_pass`; `sums_of(i)` gives the ith's sums. It is
  // called with constants, so it can index registers.
  template <int kMost, typename SumsOf>
  NYBBLE_DEVICE void Write(int first_pass, const SumsOf& sums_of) const {
    const int skipped = first_pass * kSumsPassSlots;
    const int passes = min(kMost, (batch_.count - skipped + kSumsPassSlots - 1) / kSumsPassSlots);
    const Slots slots = {batch_.first_slot + skipped + (lane_ >> 1),
                         output_ < product_.y.columns ? batch_.count - skipped - (lane_ >> 1) : 0};
    const bool is_all_valid = product_.is_simple ? WriteSimple<kMost>(passes, slots, sums_of)
                                                 : WriteAny<kMost>(passes, slots, sums_of);
    if (!is_all_valid) product_.routing.faults->bad_id = 1;
  }

 private:
  // This lane's, one in each pass.
  struct Slots {
    int first;
    int left;

    NYBBLE_DEVICE bool Has(int pass) const { return pass * kSumsPassSlots < left; }
  };

  NYBBLE_DEVICE SlotOutput Find(const Slots& slots, int pass) const {
    return SlotOutput::Find(product_, slots.first + pass * kSumsPassSlots, slots.Has(pass));
  }

  template <int kMost, typename SumsOf>
  NYBBLE_DEVICE bool WriteSimple(int passes, const Slots& slots, const SumsOf& sums_of) const {
    const TensorView& y = product_.y;
    SlotOutput outputs[kMost];
    NYBBLE_UNROLL
    for (int i = 0; i < kMost; ++i) outputs[i] = Find(slots, i);
    // Adding minus zero changes nothing, not even a zero's sign.
    gpu::Octet bias = {-0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F};
    gpu::AddBias<CudaMath>(product_, batch_.expert, output_, bias);
    bool is_all_valid = true;
    NYBBLE_UNROLL
    for (int i = 0; i < kMost && product_.routing.offsets != nullptr; ++i) {
      if (!slots.Has(i) || outputs[i].IsValid(product_)) continue;
      outputs[i].row = gpu::kNoRow;
      is_all_valid = false;
    }
    auto* const column = static_cast<std::uint8_t*>(y.Address(0, output_));
    const int row_bytes = static_cast<int>(y.row_stride) * SizeOf(y.dtype);
    const auto address = [&](int i) { return column + std::int64_t{outputs[i].row} * row_bytes; };
    gpu::StoredOctet earlier = {};
    if (product_.accumulate && outputs[0].row >= 0) earlier.Load(address(0), y.dtype);
    NYBBLE_UNROLL
    for (int i = 0; i < kMost; ++i) {
      if (i >= passes) break;
      gpu::Octet sums = Transpose(sums_of(i), lane_, lines_);
      gpu::ScaleEach(sums, outputs[i].scale * weight_scale_);
      gpu::AddEach(sums, bias);
      if (product_.accumulate) {
        gpu::AddEach(sums, gpu::Widen<CudaMath>(earlier, y.dtype));
        if (i + 1 < kMost && outputs[i + 1].row >= 0) earlier.Load(address(i + 1), y.dtype);
      }
      if (outputs[i].row >= 0) gpu::StoreVectors<CudaMath>(address(i), y.dtype, sums);
    }
    return is_all_valid;
  }

  template <int kMost, typename SumsOf>
  NYBBLE_DEVICE bool WriteAny(int passes, const Slots& slots, const SumsOf& sums_of) const {
    bool is_all_valid = true;
    SlotOutput next = Find(slots, 0);
    NYBBLE_ROLLED
    for (int i = 0; i < passes; ++i) {
      const SlotOutput slot = next;
      next = Find(slots, i + 1);
      gpu::Octet sums = {};
      NYBBLE_UNROLL
      for (int known = 0; known < kMost; ++known) {
        if (known == i) sums = sums_of(known);
      }
      sums = Transpose(sums, lane_, lines_);
      gpu::ScaleEach(sums, slot.scale * weight_scale_);
      gpu::AddBias<CudaMath>(product_, batch_.expert, output_, sums);
      if (pairing_.barrier == 0 || pairing_.is_gate)
        gpu::ActivateEach<CudaMath>(product_.activation, sums);
      if (pairing_.barrier != 0) PassGate(sums);
      if (pairing_.is_gate || !slots.Has(i)) continue;
      is_all_valid &= slot.IsValid(product_);
      if (slot.IsValid(product_)) gpu::StoreOutputs<CudaMath>(product_, slot.row, output_, sums);
    }
    return is_all_valid;
  }

  NYBBLE_DEVICE void PassGate(gpu::Octet& values) const {
    auto* parcel = reinterpret_cast<std::uint8_t*>(pairing_.gate_lines);
    __syncwarp();
    if (pairing_.is_gate) StoreParcel(parcel, lane_, values.values);
    SyncPair(pairing_.barrier);
    if (!pairing_.is_gate) gpu::MultiplyEach(values, LoadParcel(parcel, lane_));
    SyncPair(pairing_.barrier);
  }

  const gpu::Product& product_;
  const gpu::Batch batch_;
  const Pairing pairing_;
  const int lane_;
  float* const lines_;
  const float weight_scale_;
  const int output_;
};

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_TILE_SUMS_CUH_
