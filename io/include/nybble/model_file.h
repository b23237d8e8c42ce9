#ifndef NYBBLE_MODEL_FILE_H_
#define NYBBLE_MODEL_FILE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/export.h"
#include "nybble/format.h"
#include "nybble/metadata.h"
#include "nybble/weights_source.h"

namespace nybble {

// A tensor of a model. A module that GPTQ or its kin spread over several tensors is one of these,
// under the module's name and with the shape it had before; its bias stays a tensor of its own.
struct TensorInfo {
  std::string name = {};
  std::string type = {};                 // As it is stored: "Q4_K", "IQ2_XS", "I64", "GPTQ4".
  std::vector<std::int64_t> shape = {};  // Slowest first: [N, K], or [E, N, K] for experts.
  std::int64_t bytes = 0;                // In the files. Zero if the type is unknown.
  std::optional<Format> format = {};     // What it is read as. Empty if Nybble cannot read it.
};

// An open model. Only headers are read at first, and weights when their rows are asked for. Copies
// are cheap, and any number of threads may use one at once.
class NYBBLE_API ModelFile {
 public:
  // `path` is a GGUF file, any shard of a split one, a safetensors file, a safetensors index or a
  // Hugging Face folder.
  static absl::StatusOr<ModelFile> Open(std::string_view path);

  // "GGUF" or "safetensors".
  std::string_view container() const;
  // The files that hold the tensors.
  std::span<const std::string> files() const;
  // The configurations and indexes beside them.
  std::span<const std::string> companion_files() const;
  // GGUF's keys; or safetensors' `__metadata__` and the members of `config.json`, with dots between
  // the names of nested objects. An object in an array has its index for a name.
  const Metadata& metadata() const;

  // In the order of the files.
  std::span<const TensorInfo> tensors() const;
  // Null if there is none.
  const TensorInfo* FindTensor(std::string_view name) const;

  // The tensor as weights that carry its name, or the reason why it cannot be read. A vector or a
  // scalar is one row, three extents are a stack of experts, and with more, as in a convolution,
  // all but the first count inputs. The source may outlive the model.
  absl::StatusOr<WeightsSource> Source(std::string_view name) const;
  // All of the tensor's values, decoded: for biases, norms and the like.
  absl::StatusOr<std::vector<float>> ReadFloats(std::string_view name) const;

 private:
  struct State;
  explicit ModelFile(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace nybble

#endif  // NYBBLE_MODEL_FILE_H_
