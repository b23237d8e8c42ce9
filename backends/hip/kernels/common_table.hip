// The kernels that do not depend on a format.

#include "backends/hip/kernels/hip_policy.cuh"
// The kernels follow HIP's headers.
#include "backends/gpu/float_tiles.h"
#include "backends/gpu/kernels/common_kernels.cuh"
#include "backends/gpu/kernels/recurrent_kernels.cuh"
#include "backends/gpu/matrix/kernels/attention_table.cuh"
#include "backends/gpu/matrix/kernels/passes.cuh"
#include "backends/hip/kernel_tables.h"

namespace nybble {

gpu::CommonKernels gpu::FloatCommonKernels() { return MakeCommonKernels<hip::HipPolicy>(); }
gpu::RecurrentKernels gpu::RecurrentTable() { return MakeRecurrentKernels<hip::HipPolicy>(); }
gpu::PassKernels hip::PassTable() { return gpu::MakePassKernels<HipPolicy>(); }
gpu::AttentionKernels hip::AttentionTable() { return gpu::MakeMatrixAttentionKernels<HipPolicy>(); }

}  // namespace nybble
