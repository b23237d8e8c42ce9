// One token's heads for a block of attention, in shared memory: its value, and its key and queries
// once `Rope` has turned them. They have the bits that `RotateWholeHeads` would store.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ROTATED_HEADS_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ROTATED_HEADS_CUH_

#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/attention_kernels.cuh"
#include "backends/gpu/kernels/token_kernels.cuh"

namespace nybble::gpu {

// A thread takes an octet at a time. The whole block makes each call.
template <typename Math, int kHeadSize>
class RotatedHeads {
  static constexpr int kOctets = kHeadSize / Octet::kSize;
  static constexpr int kHeadsAtOnce = kSpanThreads / kOctets;
  static constexpr int kValue = 0;
  static constexpr int kKey = 1;
  static constexpr int kFirstQuery = 2;
  static constexpr int kPasses = CeilDiv(kFirstQuery + kTensorSpanHeads, kHeadsAtOnce);

 public:
  struct Shared {
    alignas(16) Turn turns[kHeadSize];
    Vector heads[kFirstQuery + kTensorSpanHeads][kOctets];

    NYBBLE_DEVICE const Vector* value() const { return heads[kValue]; }
    NYBBLE_DEVICE const Vector* key() const { return heads[kKey]; }
    NYBBLE_DEVICE const Vector* query(int head) const { return heads[kFirstQuery + head]; }
  };

  // Each step starts its loads as early as it can, since the token may be waiting by the last.
  NYBBLE_DEVICE RotatedHeads(const RotatingArguments& arguments, const SpanJob& job, Shared& shared)
      : attention_(arguments.attention), rope_(arguments.rope), job_(job), shared_(shared) {
    if (rope_.norm_weight.data == nullptr) return;
    NYBBLE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int column = rope_.HeadsShareWeights() ? in_head_ : ColumnOf(pass);
      weights_[pass].Load(VectorAddress(rope_.norm_weight, 0, column), rope_.norm_weight.dtype);
    }
  }

  // All that needs only the token's position.
  NYBBLE_DEVICE void Prepare(int row) {
    static_assert(kHeadSize <= kSpanThreads);
    if (thread_ < 2 * rope_.pairs) {
      shared_.turns[thread_] =
          ColumnTurn<Math>(rope_, row, thread_, Frequency(rope_, PairOf(rope_, thread_)));
    }
    NYBBLE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = Staged(pass) == kValue
                           ? FloatsAt(attention_.v, row, job_.kv_head * kHeadSize + in_head_)
                           : FloatsAt(rope_.x, row, ColumnOf(pass));
      factors_[pass] = Widen<Math>(weights_[pass], rope_.norm_weight.dtype);
    }
    __syncthreads();
  }

  NYBBLE_DEVICE void Stage() const {
    StoredOctet stored[kPasses] = {};
    NYBBLE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kHeadsAtOnce < count_) stored[pass].Load(sources_[pass], DType::kF16);
    }
    NYBBLE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kHeadsAtOnce + thread_ / kLanes * (kLanes / kOctets) >= count_) break;
      Octet values = Widen<Math>(stored[pass], DType::kF16);
      // The value is not turned, and must not be reported as too large for the norm.
      if (Staged(pass) == kValue) values = {};
      NormalizeHead<Math>(rope_, factors_[pass], kOctets, values);
      TurnOctet<Math>(rope_, shared_.turns, in_head_, values);
      if (Staged(pass) >= count_) continue;
      shared_.heads[Staged(pass)][in_head_ / Octet::kSize] =
          Staged(pass) == kValue ? stored[pass].first : ToHalves<Math>(values);
    }
    __syncthreads();
  }

 private:
  NYBBLE_DEVICE int Staged(int pass) const { return pass * kHeadsAtOnce + thread_ / kOctets; }

  // In `Rope`'s x. Threads past the last head repeat it, and the value's have the key's.
  NYBBLE_DEVICE int ColumnOf(int pass) const {
    const int query = min(Staged(pass), count_ - 1) - kFirstQuery;
    return (query < 0 ? attention_.heads + job_.kv_head : job_.first_head + query) * kHeadSize +
           in_head_;
  }

  const AttentionArguments& attention_;
  const RopeArguments& rope_;
  const SpanJob job_;
  Shared& shared_;
  const int count_ = kFirstQuery + job_.heads;
  const int thread_ = static_cast<int>(threadIdx.x);
  const int in_head_ = thread_ % kOctets * Octet::kSize;
  const void* sources_[kPasses] = {};
  StoredOctet weights_[kPasses] = {};
  Octet factors_[kPasses] = {};
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ROTATED_HEADS_CUH_
