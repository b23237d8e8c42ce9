#include "tests/conformance/sequences.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "tests/conformance/product.h"

namespace nybble::testing::conformance {

TensorView Sequence::Floats(const Storage& storage, std::int64_t rows, std::int64_t columns) {
  Tensor& tensor = tensors_.emplace_back(*harness_, storage.dtype, rows, columns, storage.layout);
  tensor.WriteRandom(tensors_.size());
  return tensor.view();
}

TensorView Sequence::Ids(std::span<const std::int32_t> ids) {
  return tensors_.emplace_back(Tensor::OfIds(*harness_, ids)).view();
}

Graph Sequence::Capture() {
  Stream& stream = harness_->stream();
  for (const Operation& operation : operations_) Must(stream.Reserve(operation));
  Must(stream.BeginCapture());
  for (const Operation& operation : operations_) Must(stream.Run(operation));
  return Must(stream.EndCapture());
}

void Sequence::ExpectReplayIsAlike(Code expected) {
  Stream& stream = harness_->stream();
  for (const Operation& operation : operations_) Must(stream.Run(operation));
  EXPECT_THAT(stream.Synchronize(), StatusIs(expected));
  std::vector<std::vector<std::byte>> one_by_one;
  for (Tensor& tensor : tensors_) {
    one_by_one.push_back(tensor.ReadBytes());
    tensor.Restore();
  }
  Must(stream.Replay(Capture()));
  EXPECT_THAT(stream.Synchronize(), StatusIs(expected));
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    EXPECT_TRUE(tensors_[i].ReadBytes() == one_by_one[i])
        << "tensor " << i << ", " << tensors_[i].ToString();
  }
}

void AddDecode(const DecodeCase& test, Sequence& sequence) {
  const auto rows = std::ssize(test.lengths);
  const int queries = test.heads * test.head_size;
  const int keys = test.kv_heads * test.head_size;
  const int own_pages = test.capacity / PagedAttention::kMinPageSize;
  std::vector<std::int32_t> offsets = {0};
  std::vector<std::int32_t> positions;
  for (const std::int32_t length : test.lengths) {
    if (length != 0) positions.push_back(length - 1);
    offsets.push_back(static_cast<std::int32_t>(positions.size()));
  }
  positions.resize(rows, 3);
  std::vector<std::int32_t> pages(rows * own_pages);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(1));

  const Storage halves = {DType::kF16, test.layout};
  const Storage floats = {DType::kF32, test.layout};
  const TensorView qkv = sequence.Floats(halves, rows, queries + 2 * keys);
  Rope rope = {.x = qkv.Columns(0, queries + keys),
               .positions = sequence.Ids(positions),
               .head_size = test.head_size,
               .rotated_size = test.rotated_size,
               .pairs = test.pairs};
  rope.y = test.turns_in_place ? rope.x : sequence.Floats(halves, rows, queries + keys);
  if (test.has_norm) {
    rope.head_norm = {
        sequence.Floats(floats, 1, test.has_extras ? test.head_size : queries + keys)};
  }
  PagedAttention attention = {.q = rope.y.Columns(0, queries),
                              .k = rope.y.Columns(queries, keys),
                              .v = qkv.Columns(queries + keys, keys),
                              .y = test.overwrites_queries ? qkv.Columns(0, queries)
                                                           : sequence.Floats(halves, rows, queries),
                              .offsets = sequence.Ids(offsets),
                              .lengths = sequence.Ids(test.lengths),
                              .pages = {sequence.Ids(pages).data, DType::kI32, rows, own_pages},
                              .key_cache = sequence.Floats(halves, rows * test.capacity, keys),
                              .value_cache = sequence.Floats(halves, rows * test.capacity, keys),
                              .head_size = test.head_size,
                              .longest = 1,
                              .window = test.window};
  if (test.has_extras) {
    rope.divisors = sequence.Floats(
        floats, 1, (test.rotated_size != 0 ? test.rotated_size : test.head_size) / 2);
    rope.magnitude = 1.25F;
    attention.sinks = sequence.Floats(floats, 1, test.heads);
    attention.soft_cap = 5;
  }
  if (test.copies_lengths) {
    // Into every other word and back, so that kernels do it.
    const TensorView spread = {
        sequence.Ids(std::vector(2 * rows, 1)).data, DType::kI32, 1, rows, 0, 2};
    sequence.Add(Copy{attention.lengths, spread});
    attention.lengths = sequence.Ids(std::vector(rows, 1));
    sequence.Add(Copy{spread, attention.lengths});
  }
  if (test.projects) {
    const auto projection = [&](Format format, const TensorView& y) {
      return Projection{
          MakeWeights(sequence.harness(), TestFormat{format}.Shape(y.columns, 512)).packed, y};
    };
    sequence.Add(MultiLinear{.x = sequence.Floats(floats, rows, 512),
                             .projections = {projection(Format::kQ4_K, rope.x),
                                             projection(Format::kQ6_K, *attention.v)}});
  }
  sequence.Add(rope);
  sequence.Add(attention);
}

void AddExperts(const ExpertsCase& test, Sequence& sequence) {
  const auto stack = [&](std::int64_t outputs, std::uint64_t seed) {
    return MakeWeights(sequence.harness(), test.format.Shape(outputs, test.width, test.experts), 1,
                       seed)
        .packed;
  };
  const Weights down = stack(test.outputs, 1);
  const std::int64_t width = down.info().inputs;
  const int slots = test.tokens * test.top;
  const Storage storage = {test.type, test.layout};
  const Storage floats = {DType::kF32, test.layout};
  const auto ids = [&](int count) { return sequence.Ids(std::vector(count, -7)); };
  const Route route = {.logits = sequence.Floats(storage, test.tokens, test.experts),
                       .top = test.top,
                       .renormalize = test.renormalize,
                       .weights = sequence.Floats(floats, test.tokens, test.top),
                       .offsets = ids(test.experts + 1),
                       .source_rows = ids(slots),
                       .destination_rows = ids(slots),
                       .experts = TensorView{ids(slots).data, DType::kI32, test.tokens, test.top}};
  if (test.choices.empty()) {
    sequence.Add(route);
  } else {
    sequence.Add(SortByExpert{{sequence.Ids(test.choices).data, DType::kI32, test.tokens, test.top},
                              route.offsets,
                              route.source_rows,
                              route.destination_rows});
  }
  const TensorView x = sequence.Floats(storage, test.tokens, width);
  const TensorView hidden = sequence.Floats(storage, slots, width);
  sequence.Add(GroupedLinear{.weights = stack(width, 2),
                             .x = x,
                             .y = hidden,
                             .offsets = route.offsets,
                             .source_rows = route.source_rows,
                             .norm = Normalization{sequence.Floats(floats, 1, width)},
                             .gating = Gating::kMatrix,
                             .gate = stack(width, 3),
                             .activation = Activation::kSilu});
  if (test.overwrites_logits) sequence.Add(Fill{.to = route.logits, .value = 1});
  GroupedLinear last = {.weights = down,
                        .x = hidden,
                        .y = sequence.Floats(storage, slots, test.outputs),
                        .offsets = route.offsets,
                        .destination_rows = route.destination_rows};
  if (test.has_bias) last.bias = sequence.Floats(floats, test.experts, test.outputs);
  sequence.Add(last);
  sequence.Add(
      Combine{.x = last.y,
              .weights = route.weights,
              .y = test.outputs == width ? x : sequence.Floats(storage, test.tokens, test.outputs),
              .accumulate = test.accumulate});
}

}  // namespace nybble::testing::conformance
