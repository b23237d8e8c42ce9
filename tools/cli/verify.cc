#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <future>
#include <iterator>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/arithmetic.h"
#include "base/text.h"
#include "nybble/load_model.h"
#include "nybble/model_file.h"
#include "nybble/testing/random_weights.h"
#include "ops/reference/reference.h"
#include "tools/cli/command.h"
#include "tools/cli/open_backend.h"
#include "tools/cli/output.h"
#include "tools/cli/product.h"

namespace nybble::cli {
namespace {

// Backends change kernels with the number of rows.
constexpr std::array<std::int64_t, 4> kBatches = {1, 8, 33, 130};
// The reference is slow, so large matrices repeat a few rows of x, and take the smaller batches.
constexpr std::int64_t kLargeMatrixWeights = 1 << 20;
constexpr std::int64_t kRepeatedRows = 3;

struct Matrix {
  std::string name = {};
  std::string format = {};
  std::vector<std::int64_t> shape = {};
  absl::StatusOr<WeightsSource> source;
};

struct Result {
  Matrix matrix;
  absl::StatusOr<double> error = absl::UnknownError("not run");
  double bound = 0;

  bool passed() const { return error.ok() && *error <= bound; }
};

std::vector<Matrix> BuiltInMatrices() {
  // No tile divides the outputs, and the groups of 384 end in a short one.
  constexpr std::int64_t kOutputs = 136;
  constexpr std::int64_t kInputs = 1280;
  std::vector<Matrix> matrices;
  const auto add = [&](Format format, const std::string& detail, Grouping grouping = {},
                       std::int64_t reordered_columns = 0) {
    const std::string name(FormatName(format));
    matrices.push_back(
        {name + detail,
         name,
         {kOutputs, kInputs},
         testing::RandomWeights({format, kOutputs, kInputs, 1, grouping, reordered_columns})});
  };
  for (const Format format : AllFormats()) {
    if (!IsGrouped(format)) {
      add(format, "");
      if (format == Format::kF8_E4M3) add(format, " block scales", {128, DType::kF32});
      if (format == Format::kNVFP4) add(format, " row scales", {kInputs, DType::kF32});
      continue;
    }
    add(format, " symmetric", {128, DType::kF16, Zeros::kNone});
    add(format, " zero points", {32, DType::kF16, Zeros::kInteger});
    add(format, " act-order", {128, DType::kF16, Zeros::kInteger}, kInputs);
    add(format, " real zeros", {384, DType::kBF16, Zeros::kReal});
    add(format, " per output", {kInputs, DType::kF16, Zeros::kNone});
  }
  return matrices;
}

absl::StatusOr<std::vector<Matrix>> ModelMatrices(const std::string& path) {
  NYBBLE_ASSIGN_OR_RETURN(const ModelFile model, ModelFile::Open(path));
  std::vector<Matrix> matrices;
  for (const TensorInfo& tensor : model.tensors()) {
    if (!HoldsWeights(tensor) || (tensor.shape.size() < 2 && tensor.type != "unknown")) continue;
    matrices.push_back({tensor.name, tensor.type, tensor.shape, model.Source(tensor.name)});
    absl::StatusOr<WeightsSource>& source = matrices.back().source;
    if (const absl::Status whole = source.ok() ? CheckWritten(*source) : absl::OkStatus();
        !whole.ok()) {
      source = whole;
    }
  }
  if (matrices.empty()) return NotFound("%s has no matrix to verify", path);
  return matrices;
}

// The reference for one expert, with its outputs shared among threads.
absl::StatusOr<reference::Product> ExpectedProduct(const WeightsSource& source, std::int64_t expert,
                                                   std::span<const float> x) {
  const std::int64_t outputs = source.info().outputs;
  const std::int64_t threads = std::max(1U, std::thread::hardware_concurrency());
  const std::int64_t share = std::max<std::int64_t>(CeilDiv(outputs, threads), 64);
  std::vector<std::future<absl::StatusOr<reference::Product>>> parts;
  for (std::int64_t first = 0; first < outputs; first += share) {
    const reference::OutputRange range = {expert * outputs + first,
                                          std::min(share, outputs - first)};
    parts.push_back(std::async([=] { return reference::Multiply(source, x, range); }));
  }
  reference::Product whole;
  for (auto& future : parts) {
    NYBBLE_ASSIGN_OR_RETURN(const reference::Product part, future.get());
    whole.x_rms = part.x_rms;
    whole.values.resize(part.rows() * outputs);
    for (std::int64_t row = 0; row < part.rows(); ++row) {
      std::ranges::copy(part.Row(row), &whole.values[row * outputs + whole.outputs()]);
    }
    std::ranges::copy(part.weight_squares, std::back_inserter(whole.weight_squares));
  }
  return whole;
}

// The largest error of any row, over every batch and expert.
absl::StatusOr<double> MeasureError(ComputeBackend& backend, const WeightsSource& source,
                                    const ProductOptions& options) {
  const WeightsInfo& info = source.info();
  const bool large = info.rows() * info.inputs > kLargeMatrixWeights;
  const auto batches = std::span(kBatches).first(kBatches.size() - (large ? 1 : 0));
  const std::int64_t distinct_rows = large ? kRepeatedRows : batches.back();
  std::vector<float> x = testing::RandomFloats(distinct_rows * info.inputs);
  const std::size_t distinct_values = x.size();
  x.resize(batches.back() * info.inputs);
  for (std::size_t i = distinct_values; i < x.size(); ++i) x[i] = x[i - distinct_values];

  NYBBLE_ASSIGN_OR_RETURN(const Weights stack, backend.Pack(source));
  double worst = 0;
  for (std::int64_t expert = 0; expert < info.experts; ++expert) {
    NYBBLE_ASSIGN_OR_RETURN(const Weights weights, stack.Expert(expert));
    NYBBLE_ASSIGN_OR_RETURN(const reference::Product expected,
                            ExpectedProduct(source, expert, std::span(x).first(distinct_values)));
    const double weight_norm = expected.WeightNorm();
    if (!std::isfinite(weight_norm)) return DataLoss("it holds NaN or infinity");
    for (const std::int64_t rows : batches) {
      const auto batch = std::span(x).first(rows * info.inputs);
      NYBBLE_ASSIGN_OR_RETURN(const std::vector<float> y,
                              Multiply(backend, weights, batch, options));
      for (std::int64_t row = 0; row < rows; ++row) {
        const std::int64_t same = row % distinct_rows;
        worst = std::max(
            worst, reference::RowError(std::span(y).subspan(row * info.outputs, info.outputs),
                                       expected.Row(same), expected.x_rms[same] * weight_norm));
      }
    }
  }
  return worst;
}

Result Check(ComputeBackend& backend, Matrix matrix, const ProductOptions& options) {
  // The source goes when the check ends, and with it whatever it has read.
  const absl::StatusOr<WeightsSource> source = std::move(matrix.source);
  Result result = {.matrix = std::move(matrix)};
  if (!source.ok()) {
    result.error = source.status();
    return result;
  }
  result.bound = reference::ErrorBound({.arithmetic = backend.Describe().arithmetic,
                                        .precision = options.precision(),
                                        .outputs = source->info().outputs});
  result.error = MeasureError(backend, *source, options);
  if (!result.error.ok()) {
    result.error = WithContext("tensor " + Quoted(result.matrix.name), result.error.status());
  }
  return result;
}

void PrintAsJson(const ComputeBackend& backend, const std::vector<Result>& results) {
  Json list = Json::array();
  for (const Result& result : results) {
    const bool ran = result.error.ok();
    list.push_back({{"name", result.matrix.name},
                    {"format", result.matrix.format},
                    {"shape", result.matrix.shape},
                    {"error", ran ? Json(*result.error) : Json()},
                    {"bound", ran ? Json(result.bound) : Json()},
                    {"passed", result.passed()}});
    if (!ran) list.back()["reason"] = MessageOf(result.error.status());
  }
  const DeviceDescription& device = backend.Describe();
  Json report = {{"backend", device.backend}, {"device", device.name}, {"results", list}};
  if (const std::string note = WithdrawnKernelsNote(backend); !note.empty())
    report["warning"] = note;
  PrintJson(report);
}

void PrintAsTable(const DeviceDescription& device, const std::vector<Result>& results) {
  std::vector<std::vector<std::string>> rows = {
      {"matrix", "format", "shape", "error", "bound", ""}};
  for (const Result& result : results) {
    const bool ran = result.error.ok();
    rows.push_back({result.matrix.name, result.matrix.format,
                    absl::StrJoin(result.matrix.shape, "x"),
                    ran ? absl::StrFormat("%.1e", *result.error) : "",
                    ran ? absl::StrFormat("%.1e", result.bound) : "",
                    result.passed() ? "ok"
                    : ran           ? "FAILED"
                                    : "NOT RUN"});
  }
  PrintTable("llrrrl", rows);
  PrintLine(absl::StrFormat("%d of %d passed on %s (%s)",
                            std::ranges::count_if(results, &Result::passed), results.size(),
                            device.backend, device.name));
}

absl::Status Conclude(const std::vector<Result>& results) {
  const auto failed = std::ranges::find_if_not(results, &Result::passed);
  if (failed == results.end()) return absl::OkStatus();
  if (!failed->error.ok()) return failed->error.status();
  return Internal("%s has an error of %.1e, above the bound of %.1e", Quoted(failed->matrix.name),
                  *failed->error, failed->bound);
}

class Verify final : public Command {
 public:
  Usage Describe() override {
    Usage usage = {"verify",
                   "Check a model's matrices, or a built-in set, against the f64 reference",
                   {ModelArgument(&path_, /*required=*/false), JsonArgument(&json_)}};
    options_.AddArguments(usage.arguments);
    return usage;
  }

  absl::Status Run() override {
    NYBBLE_ASSIGN_OR_RETURN(std::vector<Matrix> matrices,
                            path_.empty() ? BuiltInMatrices() : ModelMatrices(path_));
    NYBBLE_ASSIGN_OR_RETURN(const auto backend, OpenBackend(options_.backend));
    std::vector<Result> results;
    Progress progress;
    for (Matrix& matrix : matrices) {
      progress.Show(std::ssize(results), std::ssize(matrices), matrix.name);
      results.push_back(Check(*backend, std::move(matrix), options_));
    }
    progress.Erase();
    json_ ? PrintAsJson(*backend, results) : PrintAsTable(backend->Describe(), results);
    return Conclude(results);
  }

 private:
  std::string path_;
  bool json_ = false;
  ProductOptions options_;
};

}  // namespace

std::unique_ptr<Command> MakeVerifyCommand() { return std::make_unique<Verify>(); }

}  // namespace nybble::cli
