// Runs of operations that a backend may fuse once it has captured them.

#ifndef NYBBLE_TESTS_CONFORMANCE_SEQUENCES_H_
#define NYBBLE_TESTS_CONFORMANCE_SEQUENCES_H_

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "tests/conformance/random_rows.h"
#include "tests/conformance/test_formats.h"

namespace nybble::testing::conformance {

// Operations, and all the tensors that they use.
class Sequence {
 public:
  explicit Sequence(Harness& harness) : harness_(&harness) {}

  Harness& harness() const { return *harness_; }
  TensorView Floats(const Storage& storage, std::int64_t rows, std::int64_t columns);
  TensorView Ids(std::span<const std::int32_t> ids);
  void Add(const Operation& operation) { operations_.push_back(operation.Retain()); }

  Graph Capture();
  // A replay must leave every tensor as the operations do one by one, and report the same.
  void ExpectReplayIsAlike(Code expected = Code::kOk);

 private:
  Harness* harness_;
  std::deque<Tensor> tensors_;
  std::vector<Operation> operations_;
};

// `Rope`, and `PagedAttention` for a token of each sequence.
struct DecodeCase {
  std::vector<std::int32_t> lengths = {100};  // A sequence of length zero has no row.
  int heads = 4;
  int kv_heads = 1;
  int head_size = 128;
  int rotated_size = 0;
  RopePairs pairs = RopePairs::kHalves;
  bool has_norm = false;
  bool has_extras = false;  // Divisors, a magnitude, sinks and a cap.
  int window = 0;
  int capacity = 512;
  bool projects = false;  // A `MultiLinear` in two formats makes q, k and v.
  bool turns_in_place = false;
  bool overwrites_queries = false;  // Attention's y lies on `Rope`'s x.
  bool copies_lengths = false;      // An operation before them writes the lengths.
  Layout layout = {};
};
void AddDecode(const DecodeCase& test, Sequence& sequence);

// Routing, two grouped products and `Combine`.
struct ExpertsCase {
  TestFormat format = kQ4K;
  int tokens = 1;
  int experts = 16;
  int top = 4;
  int width = 256;
  int outputs = 72;
  DType type = DType::kF32;
  bool renormalize = true;
  bool accumulate = true;
  bool has_bias = false;
  std::vector<std::int32_t> choices = {};  // For `SortByExpert`, in place of `Route`.
  bool overwrites_logits = false;          // Between the two products.
  Layout layout = {};
};
void AddExperts(const ExpertsCase& test, Sequence& sequence);

}  // namespace nybble::testing::conformance

#endif  // NYBBLE_TESTS_CONFORMANCE_SEQUENCES_H_
