#include "tests/backends/gpu/emulator/language.h"
// The kernels follow the language.
#include "backends/gpu/kernels/recurrent_kernels.cuh"

namespace nybble::gpu {

RecurrentKernels RecurrentTable() { return MakeRecurrentKernels<emulator::EmulatedMath>(); }

}  // namespace nybble::gpu
