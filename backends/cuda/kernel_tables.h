// CUDA's builds of the kernels, which the files in kernels/ define.

#ifndef NYBBLE_BACKENDS_CUDA_KERNEL_TABLES_H_
#define NYBBLE_BACKENDS_CUDA_KERNEL_TABLES_H_

#include "backends/gpu/matrix/tiles.h"

namespace nybble::gpu {
struct AttentionKernels;  // Not included, so that a change to it does not rebuild every format.
}

namespace nybble::cuda {

struct FormatTable {
  gpu::FormatKernels portable;
  gpu::TileKernels tiles;
};
template <Format kFormat>
FormatTable TableFor();

gpu::CommonKernels CommonTable();
gpu::PassKernels PassTable();
gpu::AttentionKernels AttentionTable();
void AddHopperPrompts(gpu::AttentionKernels& kernels);

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNEL_TABLES_H_
