// A `Linear` or `GroupedLinear` with its tensors on the device and its right result on the host.

#ifndef NYBBLE_TESTS_CONFORMANCE_PRODUCT_H_
#define NYBBLE_TESTS_CONFORMANCE_PRODUCT_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ops/reference/reference.h"
#include "tests/conformance/harness.h"
#include "tests/conformance/tensor.h"

namespace nybble::testing::conformance {

struct TestWeights {
  WeightsSource source;
  Weights packed;
};

// Random weights, scaled so that activations near one give outputs near `gain`.
TestWeights MakeWeights(Harness& harness, const WeightsInfo& info, float gain = 1,
                        std::uint64_t seed = 1);

struct Routing {
  std::vector<std::int32_t> offsets = {};
  std::optional<std::vector<std::int32_t>> source_rows = {};
  std::optional<std::vector<std::int32_t>> destination_rows = {};
  std::optional<std::vector<std::int32_t>> expert_places = {};
};

// Expert e serves `counts[e]` slots, with no row ids.
Routing InOrder(const std::vector<std::int32_t>& counts);
// The same, with slots that read any of `x_rows` rows and write a permutation of the slots.
Routing Shuffled(const std::vector<std::int32_t>& counts, std::int64_t x_rows);

struct ProductOptions {
  std::int64_t rows = 1;                // Of x.
  std::optional<Routing> routing = {};  // Makes it a `GroupedLinear`.
  std::int64_t y_rows = 0;              // Zero means one for each slot.
  DType x_type = DType::kF16;
  DType y_type = DType::kF32;
  Layout x_layout = {};
  Layout y_layout = {};
  std::optional<DType> norm = {};  // The type of its weight.
  float epsilon = 1e-5F;
  std::optional<DType> input_scale = {};
  std::optional<DType> bias = {};
  Layout vector_layout = {};  // Of those three.
  Gating gating = Gating::kNone;
  std::optional<TestWeights> gate = {};
  Activation activation = Activation::kNone;
  bool accumulate = false;
  Precision precision = Precision::kDefault;
  bool batch_invariant = false;
  std::uint64_t seed = 2;
  // Changes a row of random activations.
  std::function<void(std::int64_t row, std::span<float> x)> edit_row = {};
  std::optional<reference::OutputRange> checked_outputs = {};  // Columns of y.
};

class Product {
 public:
  // Rows of x repeat after this many, a prime, so that the reference costs little at any size.
  static constexpr std::int64_t kDistinctRows = 67;

  Product(Harness& harness, const TestWeights& weights, ProductOptions options = {});

  Operation operation() const;
  Tensor& x() { return x_; }
  Tensor& y() { return y_; }

  // Give the same tensors other contents, and y its first ones.
  void ChangeInput(std::uint64_t seed);
  void ChangeRouting(const Routing& routing);

  // Runs it and checks y. False if the forced kernel cannot compute it.
  bool Check();
  void CheckEveryKernel();
  // Checks what y holds now.
  void ExpectRight();

 private:
  struct ExpectedRow {
    std::vector<double> values;
    double floor = 0;
  };

  void WriteActivations();
  void ComputeExpected();
  void ComputeExpert(std::int64_t expert, std::int64_t first_slot, std::int64_t end_slot);
  // The checked outputs of one matrix of a stack, `skipped` rows into it.
  std::vector<ExpectedRow> Multiply(const WeightsSource& stack, std::int64_t place,
                                    std::int64_t skipped, std::span<const float> x) const;
  reference::OutputRange CheckedOutputs() const;
  std::string ToString() const;

  Harness& harness_;
  WeightsSource source_;
  ProductOptions options_;
  Tensor x_;
  Tensor y_;
  std::optional<Tensor> norm_, input_scale_, bias_;
  std::optional<Tensor> offsets_, source_rows_, destination_rows_, expert_places_;
  std::variant<Linear, GroupedLinear> operation_;

  std::vector<float> x_values_, norm_values_, scale_values_, bias_values_, first_y_values_;
  std::vector<ExpectedRow> expected_;
  std::vector<std::int64_t> expected_index_;  // For each row of y; -1 where it is left alone.
  bool has_bad_ids_ = false;
};

// Checks options with few rows and with many, dense and grouped. Outputs are odd, which defeats
// vector stores, and then a multiple of 8, which invites them.
class EveryPath {
 public:
  // `gate_format` is for `Gating::kMatrix`, and by default the same.
  explicit EveryPath(Harness& harness, const TestFormat& format = kQ4K,
                     Gating gating = Gating::kNone, std::optional<TestFormat> gate_format = {});

  void Check(ProductOptions options);

 private:
  struct Matrices {
    TestWeights weights;
    std::optional<TestWeights> gate;
  };

  Harness& harness_;
  Gating gating_;
  std::vector<Matrices> matrices_;  // Odd, even, and experts.
};

}  // namespace nybble::testing::conformance

#endif  // NYBBLE_TESTS_CONFORMANCE_PRODUCT_H_
