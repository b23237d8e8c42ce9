#include "tests/backends/gpu/emulator/language.h"
// The kernels follow the language.
#include <cstring>
#include <utility>
#include <vector>

#include "backends/cuda/kernels/tensor_attention.cuh"
#include "backends/gpu/float_tiles.h"
#include "backends/gpu/kernels/common_kernels.cuh"

namespace nybble::gpu {
namespace emulator {
namespace {

// NVIDIA's instructions, as its PTX manual lays their operands out.
struct TensorCoreMath : EmulatedMath {
  static float Half(std::uint32_t word, int index) { return LowHalf(word >> 16 * (index % 2)); }

  static void Multiply(float* sums, const std::uint32_t* a, const std::uint32_t* b) {
    const auto& lanes = Exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
    for (int i = 0; i < 4; ++i) {
      const int column = WaveLane() % 4 * 2 + i % 2;
      for (int k = 0; k < 16; ++k) {
        sums[i] += Half(lanes[WaveLane() / 4 * 4 + k % 8 / 2][k / 8 * 2 + i / 2], k) *
                   Half(lanes[column * 4 + k % 8 / 2][4 + k / 8], k);
      }
    }
  }

  static float FromLane(float value, int lane) {
    return std::bit_cast<float>(Exchange({std::bit_cast<std::uint32_t>(value)})[lane][0]);
  }

  static Vector LoadTransposed(const Vector* row) {
    const auto& rows = Exchange({row->words[0], row->words[1], row->words[2], row->words[3]});
    const int column = WaveLane() / 4;
    Vector matrices = {};
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t pair = rows[i / 2 * 8 + WaveLane() % 4 * 2 + i % 2][column / 2];
      matrices.words[i / 2] |= (pair >> 16 * (column % 2) & 0xFFFF) << 16 * (i % 2);
    }
    return matrices;
  }

  // The target is NaN from the start of a copy until it is waited for.
  static inline std::vector<std::pair<Vector*, Vector>> copies[kPromptThreads];
  static void StartCopy(Vector* to, const void* from, bool reads) {
    copies[place.thread].emplace_back(to, reads ? *static_cast<const Vector*>(from) : Vector{});
    std::memset(to, 0xFF, sizeof(Vector));
  }
  static void FinishCopies() {
    for (const auto& [to, value] : std::exchange(copies[place.thread], {})) *to = value;
  }
};

}  // namespace
}  // namespace emulator

CommonKernels FloatCommonKernels() { return MakeCommonKernels<emulator::EmulatedMath>(); }

AttentionKernels FloatAttentionKernels() {
  return cuda::MakeTensorCoreAttentionKernels<emulator::TensorCoreMath>();
}

}  // namespace nybble::gpu
