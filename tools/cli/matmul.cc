#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <system_error>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "nybble/model_file.h"
#include "nybble/registry.h"
#include "tools/cli/command.h"
#include "tools/cli/npy.h"
#include "tools/cli/product.h"
#include "base/whole_file.h"

namespace nybble::cli {
namespace {

// Only the chosen expert is read.
absl::StatusOr<WeightsSource> ChooseExpert(const WeightsSource& stack,
                                           std::optional<std::int64_t> chosen) {
  WeightsInfo info = stack.info();
  const std::int64_t expert = chosen.value_or(0);
  if (!chosen && info.experts > 1) {
    return InvalidArgument("tensor %s is a stack of %d experts; choose one with --expert",
                           Quoted(stack.name()), info.experts);
  }
  if (expert < 0 || expert >= info.experts) {
    return InvalidArgument("tensor %s has experts 0 to %d, but no expert %d", Quoted(stack.name()),
                           info.experts - 1, expert);
  }
  info.experts = 1;
  const auto reader = [stack, first = expert * info.outputs](std::int64_t row,
                                                             std::span<std::byte> bytes) {
    return stack.ReadRows(first + row, bytes);
  };
  return WeightsSource::FromReader(info, reader,
                                   {stack.input_order().begin(), stack.input_order().end()});
}

absl::StatusOr<NpyArray> ReadNpy(const std::string& path) {
  NYBBLE_ASSIGN_OR_RETURN(const std::string contents, ReadWholeFile(path));
  absl::StatusOr<NpyArray> array = ParseNpy(contents);
  NYBBLE_RETURN_IF_ERROR(WithContext(path, array.status()));
  return array;
}

class Matmul final : public Command {
 public:
  Usage Describe() override {
    Usage usage = {
        "matmul",
        "Multiply an array by one of a model's matrices: Y = X W^T",
        {ModelArgument(&model_, /*required=*/true),
         {"TENSOR", "The matrix; for GPTQ and its kin, the module", &tensor_, /*required=*/true},
         {"--input", "X, a .npy file of floats whose last extent is K", &input_, /*required=*/true},
         {"--output", "Y, a .npy file in X's type", &output_, /*required=*/true},
         {"--expert", "Which matrix of a stack, from 0", &expert_}}};
    options_.AddArguments(usage.arguments);
    return usage;
  }

  absl::Status Run() override {
    NYBBLE_ASSIGN_OR_RETURN(const ModelFile model, ModelFile::Open(model_));
    for (const std::string& file : model.files()) {
      std::error_code ignored;
      if (!std::filesystem::equivalent(file, output_, ignored)) continue;
      return BadUsage("--output %s would overwrite the model", output_);
    }
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource stack, model.Source(tensor_));
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource source, ChooseExpert(stack, expert_));
    NYBBLE_ASSIGN_OR_RETURN(NpyArray array, ReadNpy(input_));
    if (array.shape.empty() || array.shape.back() != source.info().inputs) {
      return InvalidArgument("%s has shape (%s), but tensor %s takes rows of %d", input_,
                             absl::StrJoin(array.shape, ", "), Quoted(tensor_),
                             source.info().inputs);
    }
    NYBBLE_ASSIGN_OR_RETURN(const auto backend, CreateBackend(options_.backend));
    NYBBLE_ASSIGN_OR_RETURN(const Weights weights, backend->Pack(source.Named(tensor_)));
    NYBBLE_ASSIGN_OR_RETURN(array.values,
                            Multiply(*backend, weights, array.values, array.dtype, options_));
    array.shape.back() = source.info().outputs;
    return WriteWholeFile(output_, FormatNpy(array));
  }

 private:
  std::string model_;
  std::string tensor_;
  std::string input_;
  std::string output_;
  std::optional<std::int64_t> expert_;
  ProductOptions options_;
};

}  // namespace

std::unique_ptr<Command> MakeMatmulCommand() { return std::make_unique<Matmul>(); }

}  // namespace nybble::cli
