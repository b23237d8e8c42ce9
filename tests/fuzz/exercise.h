#ifndef NYBBLE_TESTS_FUZZ_EXERCISE_H_
#define NYBBLE_TESTS_FUZZ_EXERCISE_H_

#include <cstdlib>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/text.h"
#include "nybble/model_file.h"

namespace nybble::testing {

// A small file never exhausts memory, and its text reaches a message only escaped.
inline void CheckStatus(const absl::Status& status) {
  const std::string message(status.message());
  if (absl::IsResourceExhausted(status) || Printable(message) != message) std::abort();
}

// Opens a model, and decodes the first and last rows of whatever it offers, which must work.
inline void Exercise(const std::string& path) {
  const absl::StatusOr<ModelFile> model = ModelFile::Open(path);
  if (!model.ok()) return CheckStatus(model.status());
  CheckStatus(model->Source("m").status());
  for (const TensorInfo& tensor : model->tensors()) {
    const absl::StatusOr<WeightsSource> source = model->Source(tensor.name);
    CheckStatus(source.status());
    if (!source.ok()) continue;
    std::vector<float> row(source->info().inputs);
    for (const std::int64_t index : {std::int64_t{0}, source->info().rows() - 1}) {
      // Only NVFP4 has bytes that are refused when they are read.
      const absl::Status status = source->DecodeRows(index, row);
      if (!status.ok() && !(absl::IsDataLoss(status) && tensor.format == Format::kNVFP4))
        std::abort();
    }
  }
}

}  // namespace nybble::testing

#endif  // NYBBLE_TESTS_FUZZ_EXERCISE_H_
