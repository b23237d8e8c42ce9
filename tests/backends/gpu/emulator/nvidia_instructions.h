// NVIDIA's instructions, as its PTX manual lays their operands out.

#ifndef NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_NVIDIA_INSTRUCTIONS_H_
#define NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_NVIDIA_INSTRUCTIONS_H_

#include "tests/backends/gpu/emulator/language.h"
// The policy follows the language.
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "backends/gpu/matrix/kernels/nvidia_policy.cuh"
#include "tests/backends/gpu/emulator/inbox.h"

namespace nybble::gpu::emulator {

// The target is NaN from the start of a copy until it is waited for.
class PendingCopies {
 public:
  void Start(void* to, const void* from, bool reads) {
    open_.emplace_back(static_cast<Vector*>(to),
                       reads ? *static_cast<const Vector*>(from) : Vector{});
    std::memset(to, 0xFF, sizeof(Vector));
  }
  void Commit() { groups_.push_back(std::exchange(open_, {})); }
  void WaitForAllBut(std::size_t newest) {
    for (; groups_.size() > newest; groups_.pop_front()) {
      for (const auto& [to, value] : groups_.front()) *to = value;
    }
  }

 private:
  using Group = std::vector<std::pair<Vector*, Vector>>;
  Group open_;
  std::deque<Group> groups_;
};

struct NvidiaInstructions : EmulatedMath {
  // `element(offer, k, is_lower_row)` and `element(offer, k)` are of the lanes that hold them.
  template <typename Row, typename Column>
  static void AddProducts(float* sums, int depth, int k_in_lane, const Offers& lanes,
                          const Row& row, const Column& column) {
    for (int i = 0; i < 4; ++i) {
      const int first_of_row = WaveLane() / 4 * 4;
      const int first_of_column = (WaveLane() % 4 * 2 + i % 2) * 4;
      for (int k = 0; k < depth; ++k) {
        const int holder = k / k_in_lane % 4;
        sums[i] += row(lanes[first_of_row + holder], k, i / 2) *
                   column(lanes[first_of_column + holder], k);
      }
    }
  }

  static void MultiplyDeep(float* sums, const std::uint32_t* a, const std::uint32_t* b) {
    AddProducts(
        sums, 16, 2, Exchange({Spoiled(a[0]), a[1], a[2], a[3], b[0], b[1]}),
        [](const Offer& offer, int k, int lower) { return Input(offer[k / 8 * 2 + lower], k); },
        [](const Offer& offer, int k) { return Input(offer[4 + k / 8], k); });
  }
  static void MultiplyShallow(float* sums, const std::uint32_t* a, std::uint32_t b) {
    AddProducts(
        sums, 8, 2, Exchange({Spoiled(a[0]), a[1], b}),
        [](const Offer& offer, int k, int lower) { return Input(offer[lower], k); },
        [](const Offer& offer, int k) { return Input(offer[2], k); });
  }
  static void MultiplyTf32(float* sums, const float* a, float b_first, float b_second) {
    const auto bits = [](float value) { return std::bit_cast<std::uint32_t>(value) & 0xFFFFE000; };
    AddProducts(
        sums, 8, 1,
        Exchange({bits(a[0]), bits(a[1]), bits(a[2]), bits(a[3]), bits(b_first), bits(b_second)}),
        [](const Offer& offer, int k, int lower) {
          return std::bit_cast<float>(offer[k / 4 * 2 + lower]);
        },
        [](const Offer& offer, int k) { return std::bit_cast<float>(offer[4 + k / 4]); });
  }

  static const Offers& OfferRow(const void* row) {
    const auto& words = static_cast<const Vector*>(row)->words;
    return Exchange({words[0], words[1], words[2], words[3]});
  }
  static Vector LoadMatrices(const void* row) {
    const Offers& rows = OfferRow(row);
    Vector matrices = {};
    for (int i = 0; i < 4; ++i) matrices.words[i] = rows[i * 8 + WaveLane() / 4][WaveLane() % 4];
    return matrices;
  }
  static Vector LoadTransposedMatrices(const void* row) {
    const Offers& rows = OfferRow(row);
    const int column = WaveLane() / 4;
    Vector matrices = {};
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t pair = rows[i / 2 * 8 + WaveLane() % 4 * 2 + i % 2][column / 2];
      matrices.words[i / 2] |= (pair >> 16 * (column % 2) & 0xFFFF) << 16 * (i % 2);
    }
    return matrices;
  }

  template <typename Merge>
  static std::uint32_t MergeBF16s(std::uint32_t a, std::uint32_t b, const Merge& merge) {
    return RoundToBF16s(merge(BF16ToFloat(a & 0xFFFF), BF16ToFloat(b & 0xFFFF)),
                        merge(BF16ToFloat(a >> 16), BF16ToFloat(b >> 16)));
  }
  static std::uint32_t HigherBF16s(std::uint32_t a, std::uint32_t b) {
    return MergeBF16s(a, b, fmaxf);
  }
  static std::uint32_t LowerBF16s(std::uint32_t a, std::uint32_t b) {
    return MergeBF16s(a, b, fminf);
  }
  static std::uint32_t MultiplyBF16s(std::uint32_t a, std::uint32_t b) {
    return MergeBF16s(a, b, std::multiplies());
  }
  static float MultiplyAddIf(bool condition, float a, float b, float c) {
    return condition ? std::fma(a, b, c) : c;
  }

  static PendingCopies& Copies() {
    static PendingCopies copies[kMaxThreads];
    return copies[place.thread];
  }
  static void StartCopy(void* to, const void* from) { Copies().Start(to, from, /*reads=*/true); }
  static void StartCopyOrZero(void* to, const void* from, bool reads) {
    Copies().Start(to, from, reads);
  }
  static void StartCachedCopyOrZero(void* to, const void* from, bool reads) {
    Copies().Start(to, from, reads);
  }
  static void CommitCopies() { Copies().Commit(); }
  template <int kPending>
  static void WaitForCopies() {
    Copies().WaitForAllBut(kPending);
  }
};

struct TuringPolicy : NvidiaPolicy<NvidiaInstructions, /*kIsTuring=*/true> {};
struct AmperePolicy : NvidiaPolicy<NvidiaInstructions, /*kIsTuring=*/false> {
  // These are used only on a chip that says it has clusters.
  using Inbox = EmulatedInbox;
  static void SyncCluster() { LetClusterRun(); }
  static std::uint32_t FromBlock(const std::uint32_t& own, int block) {
    const std::ptrdiff_t at = reinterpret_cast<const std::uint8_t*>(&own) - place.shared_memory;
    return *reinterpret_cast<const std::uint32_t*>(SharedMemoryOf(block) + at);
  }
};

}  // namespace nybble::gpu::emulator

#endif  // NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_NVIDIA_INSTRUCTIONS_H_
