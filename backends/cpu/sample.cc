#include <atomic>
#include <cstdint>
#include <span>

#include "backend/rank_key.h"
#include "backend/row_sampler.h"
#include "backends/cpu/execute.h"
#include "backends/cpu/views.h"

namespace nybble::cpu {
namespace {

// A team of one thread.
class Soloist {
 public:
  using Sum = double;

  explicit Soloist(const Kernels& kernels) : kernels_(kernels) {}

  template <typename Visitor>
  void ForEach(const TensorView& view, std::int64_t row, const Visitor& visit) const {
    FloatSlab slab;
    for (std::int64_t first = 0; first < view.columns; first += kSlabValues) {
      const int count = SlabColumns(view.columns, first);
      ReadRow(kernels_, view, row, first, std::span(slab.values, count));
      for (int i = 0; i < count; ++i) visit(static_cast<int>(first) + i, slab.values[i]);
    }
  }
  template <typename Visitor>
  static void ForEachIndex(int count, const Visitor& visit) {
    for (int i = 0; i < count; ++i) visit(i);
  }

  static Ranked Best(Ranked own) { return own; }
  static float Total(Sum own) { return static_cast<float>(own); }
  static SampleSettings Read(const SampleSettings& settings) { return settings; }
  static float At(const TensorView& view, std::int64_t row, int column) {
    return FloatAt(view, row, column);
  }
  static void Sync() {}
  static bool IsLeader() { return true; }

  float KthLargest(const TensorView& view, std::int64_t row, int k) const {
    DigitSearch search = {.rank = k};
    while (!search.IsDone()) {
      std::uint32_t counts[DigitSearch::kDigits] = {};
      ForEach(view, row, [&](int /*column*/, float value) {
        if (const int digit = search.DigitOf(value); digit >= 0) ++counts[digit];
      });
      search.Narrow(counts);
    }
    return RankKey::Value(search.key);
  }

 private:
  const Kernels& kernels_;
};

}  // namespace

bool SampleRows(const Sample& op, const Kernels& kernels, std::byte* scratch, ThreadPool& threads) {
  const SampleCall call = SampleCall::Of(op, scratch);
  const Soloist team(kernels);
  std::atomic<bool> is_valid = true;
  threads.ForEach(op.logits.rows, 8 * op.logits.columns, [&](std::int64_t row) {
    if (!RowSampler(call, row, team).Run()) is_valid = false;
  });
  return is_valid;
}

}  // namespace nybble::cpu
