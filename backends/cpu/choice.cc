#include "backends/cpu/choice.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "backend/visit.h"
#include "base/status.h"
#include "formats/rows.h"

namespace nybble::cpu {
namespace {

constexpr std::array<std::string_view, 5> kLoopNames = {"one_row", "integer", "bf16", "words",
                                                        "float"};

// From this many rows for each matrix, rounding its weights to words repays the time.
constexpr std::int64_t kRowsForWords = 16;

bool HasWordKernels(const Isa& isa) {
  return isa.kernels->for_format(Format::kF16).multiply_word_rows != nullptr;
}

bool HasBf16Kernels(const Isa& isa) {
  return isa.kernels->for_format(Format::kQ4_0).multiply_bf16 != nullptr;
}

std::string Name(const Isa& isa, Loop loop) {
  return absl::StrFormat("%s/%s", isa.name, kLoopNames[static_cast<int>(loop)]);
}

// The integer kernels apply a scale once for each chunk.
bool ChunksHaveOneScale(const WeightsInfo& info) {
  return !IsGrouped(info.format) || info.grouping.size % kChunkValues == 0 ||
         info.grouping.size >= info.columns();
}

template <typename Op>
absl::StatusOr<Choice> ChooseLoop(Choice choice, std::optional<Loop> forced, const Op& op,
                                  std::int64_t rows, std::int64_t experts = 1) {
  const Isa& isa = choice.isa;
  choice.is_forced = forced.has_value();
  if (op.precision == Precision::kDefault && HasIntegerKernels(isa)) {
    const bool in_words =
        HasWordKernels(isa) && !op.batch_invariant && rows >= kRowsForWords * experts;
    if (forced != Loop::kWords) {
      choice.quantized_loop = forced.value_or(rows == 1 ? Loop::kOneRow : Loop::kInteger);
    }
    bool in_bf16 = !forced && !op.batch_invariant && rows >= kRowsForBf16 && HasBf16Kernels(isa);
    ForEachWeights(op, [&](const Weights& weights) {
      in_bf16 &= choice.With(Loop::kBf16).LoopFor(weights.info()) == Loop::kBf16;
    });
    if (in_bf16 && rows >= kRowsForBf16 * experts) choice.quantized_loop = Loop::kBf16;
    choice.varies_by_expert = in_bf16 && experts > 1;
    if (forced ? forced == Loop::kWords : in_words) choice.half_loop = Loop::kWords;
  }
  absl::Status status;
  ForEachWeights(op, [&](const Weights& weights) {
    if (!forced || choice.LoopFor(weights.info()) == *forced) return;
    status.Update(
        Unimplemented("the forced kernel %s cannot multiply by these %s weights at this precision",
                      Name(isa, *forced), FormatName(weights.info().format)));
  });
  NYBBLE_RETURN_IF_ERROR(status);
  return choice;
}

}  // namespace

Loop Choice::LoopFor(const WeightsInfo& info) const {
  if (DenseType(info.format)) return info.format == Format::kF32 ? Loop::kFloat : half_loop;
  if (info.format == Format::kF8_E4M3) return Loop::kFloat;
  return ChunksHaveOneScale(info) ? quantized_loop : Loop::kFloat;
}

bool HasIntegerKernels(const Isa& isa) {
  return isa.kernels->for_format(Format::kQ4_0).multiply_quantized_rows != nullptr;
}

Chooser::Chooser(const std::vector<Isa>& isas, const ThreadPool& threads) : threads_(threads) {
  for (const Isa& isa : isas) {
    limits_.push_back({std::string(isa.name), isa, std::nullopt});
    const auto add = [&](Loop loop) { limits_.push_back({Name(isa, loop), isa, loop}); };
    if (HasIntegerKernels(isa))
      std::ranges::for_each(std::array{Loop::kOneRow, Loop::kInteger}, add);
    if (HasBf16Kernels(isa)) add(Loop::kBf16);
    if (HasWordKernels(isa)) add(Loop::kWords);
    add(Loop::kFloat);
  }
}

absl::StatusOr<Choice> Chooser::Choose(const Operation& operation) const {
  const Limit& forced = limits_[forced_];
  const Choice plain = {.isa = forced.isa, .threads = threads_.threads()};
  if (const auto* op = operation.As<Linear>()) {
    return ChooseLoop(plain, forced.loop, *op, op->x.rows);
  }
  if (const auto* op = operation.As<GroupedLinear>()) {
    return ChooseLoop(plain, forced.loop, *op, op->slots(), op->experts());
  }
  if (const auto* op = operation.As<MultiLinear>()) {
    return ChooseLoop(plain, forced.loop, *op, op->x.rows);
  }
  return plain;
}

std::vector<std::string> Chooser::KernelNames() const {
  std::vector<std::string> names;
  for (const Limit& limit : limits_) {
    if (limit.loop) names.push_back(limit.name);
  }
  return names;
}

absl::Status Chooser::Force(std::string_view name) {
  const auto limit =
      name.empty() ? limits_.begin() : std::ranges::find(limits_, name, &Limit::name);
  if (limit == limits_.end()) {
    return NotFound("there is no kernel named \"%s\"; there are %s", name,
                    absl::StrJoin(KernelNames(), ", "));
  }
  forced_ = limit - limits_.begin();
  return absl::OkStatus();
}

absl::StatusOr<std::string> Chooser::KernelFor(const Operation& operation) const {
  NYBBLE_ASSIGN_OR_RETURN(const Choice choice, Choose(operation));
  const std::vector<Weights> weights = operation.weights();
  return Name(choice.isa, weights.empty() ? Loop::kFloat : choice.LoopFor(weights.front().info()));
}

}  // namespace nybble::cpu
