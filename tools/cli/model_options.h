// What the subcommands that run whole models share.

#ifndef NYBBLE_TOOLS_CLI_MODEL_OPTIONS_H_
#define NYBBLE_TOOLS_CLI_MODEL_OPTIONS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/architectures/architecture.h"
#include "models/language_model.h"
#include "models/text/splitter.h"
#include "nybble/models.h"
#include "tools/cli/command.h"

namespace nybble::cli {

struct ModelOptions {
  std::string backend = "auto";
  std::int64_t threads = 0;
  std::string precision = "default";
  std::string activations = "f32";
  std::string cache = "f16";
  std::int64_t batch = 512;
  bool batch_invariant = false;
  std::string gpu_memory = {};
  // Only `generate` has arguments for these two.
  std::int64_t draft_tokens = 0;
  std::optional<models::OpenModel> draft_model = {};

  void AddArguments(std::vector<Argument>& arguments);
};

inline Argument CacheArgument(std::string* cache) {
  return {.name = "--cache",
          .help = "The type of a model's KV cache; 8-bit halves its memory",
          .target = cache,
          .choices = {"f16", "bf16", "8-bit"}};
}

inline Argument GpuMemoryArgument(std::string* size) {
  return {"--gpu-memory",
          "The most GPU memory to take, such as 8GiB; the CPU runs what does not fit (default: "
          "what is free)",
          size};
}

inline Argument GgufArgument(std::string* path) {
  return {"MODEL",
          "A GGUF file or shard, or a Hugging Face folder, of the architecture " +
              models::ArchitectureNames(),
          path,
          /*required=*/true};
}

inline Argument SplittingRuleArgument(std::string* rule) {
  return {"--splitting-rule",
          "How to split text, if the file does not say: " + models::Splitter::Names(), rule};
}

inline Argument LoraArgument(std::string* path) {
  return {"--lora", "A LoRA adapter to apply: a peft folder or a GGUF file", path};
}

absl::StatusOr<models::OpenModel> OpenModel(const std::string& path,
                                            const LanguageModelOptions& options);

// Says so if the model was not trained on as many tokens.
void RemarkOnContext(const models::OpenModel& model, std::int64_t context);

// A model on its device, with an idle engine.
struct RunningModel {
  // `sizes` has the engine's options that `options` lacks.
  static absl::StatusOr<RunningModel> Start(const models::OpenModel& model,
                                            const ModelOptions& options, EngineOptions sizes);

  std::unique_ptr<ComputeBackend> backend;
  LanguageModel model;
  Engine engine;
};

}  // namespace nybble::cli

#endif  // NYBBLE_TOOLS_CLI_MODEL_OPTIONS_H_
