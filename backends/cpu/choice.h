// Which kernel computes a product.

#ifndef NYBBLE_BACKENDS_CPU_CHOICE_H_
#define NYBBLE_BACKENDS_CPU_CHOICE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/cpu/host.h"
#include "backends/cpu/thread_pool.h"
#include "nybble/extensions.h"
#include "nybble/operation.h"

namespace nybble::cpu {

enum class Loop : std::uint8_t {
  kOneRow,   // Decodes to bytes in registers, for each row of x.
  kInteger,  // Decodes a slab to bytes once, for many rows.
  kBf16,     // Decodes it to bf16, for AMX. It takes all of an operation's matrices, or none.
  kWords,    // Rounds a slab of f16 or bf16 to 16-bit integers once, for many rows.
  kFloat,    // Multiplies in f32. It can compute every product.
};

// From this many rows for a matrix, decoding its weights to bf16 repays the time. On a Xeon it ties
// at 32, and is 1.3 times as fast at 64.
inline constexpr std::int64_t kRowsForBf16 = 48;

struct Choice {
  Isa isa;
  Loop quantized_loop = Loop::kFloat;
  // Routing is uneven, so each expert takes kBf16 or kInteger by its own slots. `quantized_loop` is
  // then only that of an average one.
  bool varies_by_expert = false;
  Loop half_loop = Loop::kFloat;  // For weights of f16 and bf16.
  bool is_forced = false;
  int threads = 1;  // Those that scratch has room for.

  Loop LoopFor(const WeightsInfo& info) const;
  Choice With(Loop quantized) const {
    return {isa, quantized, false, half_loop, is_forced, threads};
  }
};

// Kernels are named "avx2/one_row" and so on, so forcing a family forces an instruction set.
class Chooser final : public KernelControl {
 public:
  // The first is the default.
  Chooser(const std::vector<Isa>& isas, const ThreadPool& threads);

  // For an operation that is no product with packed weights, only the instruction set matters.
  absl::StatusOr<Choice> Choose(const Operation& operation) const;
  const Isa& default_isa() const { return limits_.front().isa; }

  std::vector<std::string> KernelNames() const override;
  absl::Status Force(std::string_view name) override;
  absl::StatusOr<std::string> KernelFor(const Operation& operation) const override;

 private:
  // What a name can force: a family, or one of its loops.
  struct Limit {
    std::string name;
    Isa isa;
    std::optional<Loop> loop;
  };

  const ThreadPool& threads_;
  std::vector<Limit> limits_;
  std::atomic<std::size_t> forced_ = 0;  // The first is the default's family.
};

bool HasIntegerKernels(const Isa& isa);

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_CHOICE_H_
