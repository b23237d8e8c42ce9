#include "tools/cli/command.h"

namespace nybble::cli {

absl::StatusOr<OutputFile> PrepareOutput(const std::string& path, const ModelFile* model,
                                         std::vector<std::string> inputs) {
  if (model != nullptr) {
    for (const auto files : {model->files(), model->companion_files()}) {
      inputs.insert(inputs.end(), files.begin(), files.end());
    }
  }
  absl::StatusOr<OutputFile> file = OutputFile::Prepare(path, inputs);
  if (absl::IsInvalidArgument(file.status())) return BadUsage("%s", file.status().message());
  return file;
}

}  // namespace nybble::cli
