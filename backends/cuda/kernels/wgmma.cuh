// The warpgroup product of sm_90a, for each width that the kernels use.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_WGMMA_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_WGMMA_CUH_

#include <cstdint>

#include "base/device_code.h"

namespace nybble::cuda {

// Keeps the compiler from moving a value's computation or its uses across this point.
NYBBLE_DEVICE void Pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
NYBBLE_DEVICE void Pin(std::uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <typename Value, int kCount>
NYBBLE_DEVICE void PinEach(Value (&values)[kCount]) {
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; ++i) Pin(values[i]);
}

// Describes rows of 64 halves in shared memory, at a multiple of 1024 bytes and swizzled as the
// tensor copy leaves them. The low bits count 16 bytes, so adding to them moves along the rows.
NYBBLE_DEVICE std::uint64_t SwizzledRowsDescriptor(std::uint32_t address) {
  constexpr std::uint64_t kEightRowsApart = std::uint64_t{1024 / 16} << 32;
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  return kSwizzle128 | kEightRowsApart | 1 << 16 | (address & 0x3FFFF) / 16;
}

// The same memory as a transposed operand, in which a row is one value of k. Each further 64 of its
// columns lie `panel_bytes` on.
NYBBLE_DEVICE std::uint64_t SwizzledColumnsDescriptor(std::uint32_t address, int panel_bytes) {
  return SwizzledRowsDescriptor(address) + ((panel_bytes / 16 - 1) << 16);
}

// Orders this thread's writes to registers before the products that follow. Operands must be pinned
// before it, or ptxas runs the products one at a time, and says so in note C7515.
NYBBLE_DEVICE void FenceProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NYBBLE_DEVICE void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
NYBBLE_DEVICE void WaitForProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Starts sums (64 x kWidth) += a (64 x 16, in registers) times b (16 x kWidth, in shared memory).
template <int kWidth>
NYBBLE_DEVICE void StartProduct(float* sums, const std::uint32_t* a, std::uint64_t b);

// The same with b transposed.
template <int kWidth>
NYBBLE_DEVICE void StartTransposedProduct(float* sums, const std::uint32_t* a, std::uint64_t b);

// The same as the first, with a in shared memory too. Unless it `adds`, it replaces the sums.
template <int kWidth>
NYBBLE_DEVICE void StartSharedProduct(float* sums, std::uint64_t a, std::uint64_t b, bool adds);

// clang-format off
#define NYBBLE_SUMS_8(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
    "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define NYBBLE_SUMS_16(i) NYBBLE_SUMS_8(i), NYBBLE_SUMS_8((i) + 8)
#define NYBBLE_SUMS_24(i) NYBBLE_SUMS_16(i), NYBBLE_SUMS_8((i) + 16)
#define NYBBLE_SUMS_32(i) NYBBLE_SUMS_16(i), NYBBLE_SUMS_16((i) + 16)
#define NYBBLE_SUMS_48(i) NYBBLE_SUMS_32(i), NYBBLE_SUMS_16((i) + 32)
#define NYBBLE_SUMS_64(i) NYBBLE_SUMS_32(i), NYBBLE_SUMS_32((i) + 32)
#define NYBBLE_SUMS_80(i) NYBBLE_SUMS_64(i), NYBBLE_SUMS_16((i) + 64)
#define NYBBLE_SUMS_128(i) NYBBLE_SUMS_64(i), NYBBLE_SUMS_64((i) + 64)

#define NYBBLE_PLACES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NYBBLE_PLACES_16 NYBBLE_PLACES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NYBBLE_PLACES_24 NYBBLE_PLACES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NYBBLE_PLACES_32 NYBBLE_PLACES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NYBBLE_PLACES_48 NYBBLE_PLACES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NYBBLE_PLACES_64 NYBBLE_PLACES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NYBBLE_PLACES_80 NYBBLE_PLACES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NYBBLE_PLACES_128 NYBBLE_PLACES_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
    ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define NYBBLE_WGMMA(width, count) \
  "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.f16.f16 {" NYBBLE_PLACES_##count "}, "

// NOLINTBEGIN(bugprone-macro-parentheses): its arguments are a name and literals.
#define NYBBLE_DEFINE_PRODUCT(name, width, count, a_and_b, transposes)                    \
  template <>                                                                             \
  NYBBLE_DEVICE void name<width>(float* sums, const std::uint32_t* a, std::uint64_t b) {  \
    asm volatile(NYBBLE_WGMMA(width, count) a_and_b ", 1, 1, 1, " #transposes ";"         \
                 : NYBBLE_SUMS_##count(0)                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                   \
  }
// NOLINTEND(bugprone-macro-parentheses)

NYBBLE_DEFINE_PRODUCT(StartProduct, 16, 8, "{%8,%9,%10,%11}, %12", 0)
NYBBLE_DEFINE_PRODUCT(StartProduct, 32, 16, "{%16,%17,%18,%19}, %20", 0)
NYBBLE_DEFINE_PRODUCT(StartProduct, 48, 24, "{%24,%25,%26,%27}, %28", 0)
NYBBLE_DEFINE_PRODUCT(StartProduct, 64, 32, "{%32,%33,%34,%35}, %36", 0)
NYBBLE_DEFINE_PRODUCT(StartProduct, 96, 48, "{%48,%49,%50,%51}, %52", 0)
NYBBLE_DEFINE_PRODUCT(StartProduct, 128, 64, "{%64,%65,%66,%67}, %68", 0)

NYBBLE_DEFINE_PRODUCT(StartProduct, 160, 80, "{%80,%81,%82,%83}, %84", 0)
NYBBLE_DEFINE_PRODUCT(StartProduct, 256, 128, "{%128,%129,%130,%131}, %132", 0)
NYBBLE_DEFINE_PRODUCT(StartTransposedProduct, 64, 32, "{%32,%33,%34,%35}, %36", 1)
NYBBLE_DEFINE_PRODUCT(StartTransposedProduct, 128, 64, "{%64,%65,%66,%67}, %68", 1)
NYBBLE_DEFINE_PRODUCT(StartTransposedProduct, 256, 128, "{%128,%129,%130,%131}, %132", 1)

#define NYBBLE_DEFINE_SHARED_PRODUCT(width, count, a_and_b, adds_place)                       \
  template <>                                                                                 \
  NYBBLE_DEVICE void StartSharedProduct<width>(float* sums, std::uint64_t a, std::uint64_t b, \
                                               bool adds) {                                   \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds_place ", 0; "                   \
                 NYBBLE_WGMMA(width, count) a_and_b ", adds, 1, 1, 0, 0; }"                   \
                 : NYBBLE_SUMS_##count(0)                                                     \
                 : "l"(a), "l"(b), "r"(adds ? 1 : 0));                                        \
  }

NYBBLE_DEFINE_SHARED_PRODUCT(32, 16, "%16, %17", "%18")
NYBBLE_DEFINE_SHARED_PRODUCT(64, 32, "%32, %33", "%34")
NYBBLE_DEFINE_SHARED_PRODUCT(128, 64, "%64, %65", "%66")
// clang-format on

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_WGMMA_CUH_
