// Barriers, bulk copies and clusters: instructions of sm_90. Addresses are in shared memory.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_PTX_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_PTX_CUH_

#include <cstdint>

#include "base/device_code.h"

namespace nybble::cuda {

// True in one lane of a whole warp. The compiler knows that, as it does not of a test for lane 0.
NYBBLE_DEVICE bool IsElected() {
  std::uint32_t is_elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected != 0;
}

// A barrier, numbered from 1 to 15, for two warps.
NYBBLE_DEVICE void SyncPair(int barrier) {
  asm volatile("bar.sync %0, 64;" ::"r"(barrier) : "memory");
}

// The same for two warpgroups. One that only signals does not wait.
NYBBLE_DEVICE void SyncGroups(int barrier) {
  asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory");
}
NYBBLE_DEVICE void SignalGroup(int barrier) {
  asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory");
}

NYBBLE_DEVICE void InitializeBarrier(std::uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
// Orders this thread's writes to shared memory before the copy engine's accesses.
NYBBLE_DEVICE void FenceForCopyEngine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

NYBBLE_DEVICE void Arrive(std::uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Arrives later, once this thread's `cp.async` copies have.
NYBBLE_DEVICE void ArriveAfterCopies(std::uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
// The barrier may be in another block of the cluster.
NYBBLE_DEVICE void ArriveAnywhere(std::uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Arrives, and holds the phase open until copies have brought `bytes`.
NYBBLE_DEVICE void ArriveExpecting(std::uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
NYBBLE_DEVICE void WaitForPhase(std::uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Policies for the L2 cache. Weights that are read once would otherwise push out everything else,
// even the end of the kernel that is reading them.
NYBBLE_DEVICE std::uint64_t EvictFirst() {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
NYBBLE_DEVICE std::uint64_t EvictNormally() {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

NYBBLE_DEVICE void CopyBulk(std::uint32_t to, const void* from, int bytes, std::uint32_t barrier,
                            std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}
// Copies a tensor map's box. Whatever lies outside the tensor arrives as zeros.
NYBBLE_DEVICE void CopyBox(std::uint32_t to, const void* map, int column, int row,
                           std::uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}
// The same, to that place and barrier in both blocks of a cluster.
NYBBLE_DEVICE void CopyBoxToPair(std::uint32_t to, const void* map, int column, int row,
                                 std::uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], 3;" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}
NYBBLE_DEVICE void PrefetchTensorMap(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// Every warp of a warpgroup calls these together.
template <int kRegisters>
NYBBLE_DEVICE void GiveUpRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
NYBBLE_DEVICE void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The two halves of a barrier for the whole cluster, which publishes newly initialised barriers.
NYBBLE_DEVICE void ArriveInCluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
NYBBLE_DEVICE void WaitForCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in another block of the cluster.
NYBBLE_DEVICE std::uint32_t InBlock(std::uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores four floats in another block, and counts their bytes on a barrier there.
NYBBLE_DEVICE void Send(std::uint32_t to, const float* values, std::uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}
NYBBLE_DEVICE void SendOne(std::uint32_t to, float value, std::uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
      "f"(value), "r"(barrier)
      : "memory");
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_PTX_CUH_
