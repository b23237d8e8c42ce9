// Where the warps that share a token's keys meet, to merge their parts.
//
// They are one block's, or a cluster's. A cluster of C blocks shares the columns out: block r gets
// every warp's sums of octets r, r + C and so on. It keeps those from block s where a block that is
// alone would keep octets s, s + C and so on. So a thread always merges one block's warps, and then
// C neighbouring lanes merge the blocks.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_SPAN_PARTS_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_SPAN_PARTS_CUH_

#include <cstdint>

#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/attention_kernels.cuh"
#include "backends/gpu/matrix/kernels/policy.cuh"

namespace nybble::gpu {

template <typename Math, int kHeadSize>
class SpanParts {
  static constexpr int kWarps = kSpanThreads / kLanes;
  static constexpr int kOctets = kHeadSize / Octet::kSize;

 public:
  struct Shared {
    struct Head {
      alignas(16) Octet sums[kWarps][kOctets];
      Softmax softmaxes[kWarps][HasClusters<Math> ? kMostClusterSpans : 1];
      Octet padding;  // Against bank conflicts.
    };
    Head heads[kTensorSpanHeads];
    std::uint64_t inbox;
  };

  // Every thread of the cluster constructs one, before the block uses any shared memory.
  NYBBLE_DEVICE SpanParts(const AttentionArguments& arguments, const SpanJob& job, Shared& shared)
      : arguments_(arguments), job_(job), shared_(shared) {
    if constexpr (HasClusters<Math>) {
      if (is_cluster()) inbox().Open();
    }
  }

  NYBBLE_DEVICE bool is_cluster() const { return HasClusters<Math> && arguments_.is_clustered; }

  // These two give a warp's part of one of the job's heads. In a cluster only warps that have keys
  // call them. Four lanes in a row give the same softmax.
  NYBBLE_DEVICE void Give(int head, const Softmax& softmax) const {
    Softmax& place = shared_.heads[head].softmaxes[warp_][rank()];
    if constexpr (HasClusters<Math>) {
      if (is_cluster()) {
        const float values[] = {softmax.largest, softmax.total};
        NYBBLE_ROLLED
        for (int block = thread_ % 4; block < blocks(); block += 4)
          inbox().template Send<2>(block, &place, values);
        return;
      }
    }
    if (thread_ % 4 == 0) place = softmax;
  }
  NYBBLE_DEVICE void Give(int head, int octet, const Octet& sums) const {
    const int owner = octet & (blocks() - 1);
    Octet& place = shared_.heads[head].sums[warp_][octet - owner + rank()];
    if constexpr (HasClusters<Math>) {
      if (is_cluster()) {
        inbox().template Send<4>(owner, place.values, sums.values);
        inbox().template Send<4>(owner, place.values + 4, sums.values + 4);
        return;
      }
    }
    place = sums;
  }

  // The whole block calls these two. The first may come as soon as the span is known.
  NYBBLE_DEVICE void Expect(const Span& span) const {
    if constexpr (HasClusters<Math>) {
      if (!is_cluster() || warp_ != 0 || span.extent == 0) return;
      const auto warps = static_cast<int>(
          Math::CountAmongLanes(thread_ < blocks() ? WarpsWithKeys(span, thread_) : 0));
      const int octets = kOctets >> __popc(blocks() - 1);
      inbox().Expect(warps * job_.heads * (octets * int{sizeof(Octet)} + int{sizeof(Softmax)}));
    }
  }
  NYBBLE_DEVICE void Finish(Span span) const {
    Receive();
    span.is_alone |= is_cluster();
    const int from = thread_ & (blocks() - 1);
    const int warps = is_cluster() ? WarpsWithKeys(span, from) : kWarps;
    NYBBLE_ROLLED
    for (int i = thread_; i < RoundUp(job_.heads * kOctets, kLanes); i += kSpanThreads) {
      const int head = i / kOctets;
      const int column = (i % kOctets - from + rank()) * Octet::kSize;
      const typename Shared::Head& parts = shared_.heads[head];
      SpanPart part = SpanPart::Merge<kWarps>(
          warps, [&](int warp) { return parts.softmaxes[warp][from]; },
          [&](int warp) { return parts.sums[warp][i % kOctets]; });
      if (is_cluster()) part.MergeAmongLanes<Math>(blocks());
      if (from == 0 && head < job_.heads && column < arguments_.head_size)
        part.Store<Math>(arguments_, job_, span, head, column);
    }
  }

 private:
  NYBBLE_DEVICE int blocks() const { return is_cluster() ? arguments_.splits : 1; }
  NYBBLE_DEVICE int rank() const { return is_cluster() ? job_.split : 0; }
  NYBBLE_DEVICE auto inbox() const { return typename Math::Inbox(&shared_.inbox); }

  static NYBBLE_DEVICE int WarpsWithKeys(const Span& span, int split) {
    return min(CeilDiv(max(span.extent - split * span.length, 0), kKeyGroup), kWarps);
  }

  NYBBLE_DEVICE void Receive() const {
    if constexpr (HasClusters<Math>) {
      if (is_cluster()) return inbox().Wait();
    }
    __syncthreads();
  }

  const AttentionArguments& arguments_;
  const SpanJob job_;
  Shared& shared_;
  const int thread_ = static_cast<int>(threadIdx.x);
  const int warp_ = thread_ / kLanes;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_SPAN_PARTS_CUH_
