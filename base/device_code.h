// Marks for code that kernels run and that host tests also compile.

#ifndef NYBBLE_BASE_DEVICE_CODE_H_
#define NYBBLE_BASE_DEVICE_CODE_H_

// Every GPU compiler defines this as a macro.
#ifdef __device__
#define NYBBLE_DEVICE __device__ __forceinline__
#define NYBBLE_DEVICE_DATA __device__
#define NYBBLE_UNROLL _Pragma("unroll")
#define NYBBLE_ROLLED _Pragma("unroll 1")
#else
#define NYBBLE_DEVICE inline
#define NYBBLE_DEVICE_DATA
#define NYBBLE_UNROLL
#define NYBBLE_ROLLED
#endif

// Lets nvcc take the address of a kernel's argument without copying it.
#ifdef __NVCC__
#define NYBBLE_GRID_CONSTANT __grid_constant__
#else
#define NYBBLE_GRID_CONSTANT
#endif

#endif  // NYBBLE_BASE_DEVICE_CODE_H_
