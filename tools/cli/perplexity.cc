#include "models/engine/perplexity.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/whole_file.h"
#include "tools/cli/command.h"
#include "tools/cli/model_options.h"
#include "tools/cli/output.h"
#include "tools/cli/stopwatch.h"

namespace nybble::cli {
namespace {

constexpr std::int64_t kDefaultWindow = 512;

class Perplexity final : public Command {
 public:
  Usage Describe() override {
    Usage usage = {
        "perplexity",
        "Measure how well a model predicts a text, as llama-perplexity does",
        {GgufArgument(&path_),
         {"--file", "The text, or - for standard input", &file_, /*required=*/true},
         Within(models::kShortestWindow, kMostTokens,
                {"--context", "The tokens in a window (default: 512, or the model's if fewer)",
                 &given_context_}),
         SplittingRuleArgument(&loading_.splitting_rule),
         LoraArgument(&loading_.lora),
         Within(1, kMostTokens,
                {"--windows", "The most windows to score (default: all)", &windows_}),
         JsonArgument(&json_)}};
    options_.AddArguments(usage.arguments);
    return usage;
  }

  absl::Status Run() override {
    NYBBLE_ASSIGN_OR_RETURN(const models::OpenModel model, OpenModel(path_, loading_));
    context_ =
        given_context_.value_or(std::min(kDefaultWindow, model.checkpoint.config.trained_context));
    RemarkOnContext(model, context_);
    NYBBLE_ASSIGN_OR_RETURN(const std::vector<Token> tokens, ReadTokens(*model.tokenizer));
    NYBBLE_ASSIGN_OR_RETURN(
        RunningModel running,
        RunningModel::Start(model, options_,
                            {.context = context_, .sequences = 1, .reuse_prefixes = false}));

    Progress progress;
    progress.Show(0, 1, "scoring");
    const auto show = [&](const models::Perplexity& so_far) {
      progress.Show(so_far.windows * context_, std::ssize(tokens),
                    absl::StrFormat("perplexity so far %.4f", so_far.value));
    };
    const auto bos = model.tokenizer->adds_bos() ? model.tokenizer->bos() : std::nullopt;
    const Stopwatch stopwatch;
    NYBBLE_ASSIGN_OR_RETURN(const models::Perplexity result,
                            models::MeasurePerplexity(running.engine, tokens, bos, show));
    progress.Erase();
    Report(running.backend->Describe(), result,
           static_cast<double>(tokens.size()) / stopwatch.seconds());
    return absl::OkStatus();
  }

 private:
  // Whole windows of them.
  absl::StatusOr<std::vector<Token>> ReadTokens(const models::Tokenizer& tokenizer) const {
    NYBBLE_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file_));
    const auto wanted = static_cast<std::size_t>(windows_.value_or(kMostTokens) * context_);
    NYBBLE_ASSIGN_OR_RETURN(std::vector<Token> tokens,
                            tokenizer.Encode(text, {.most_tokens = wanted}));
    if (std::ssize(tokens) < context_) {
      return InvalidArgument("%s has %s, but a window takes %d; see --context", file_,
                             Counted(std::ssize(tokens), "token", "tokens"), context_);
    }
    tokens.resize(std::ssize(tokens) / context_ * context_);
    return tokens;
  }

  void Report(const DeviceDescription& device, const models::Perplexity& result,
              double tokens_per_second) const {
    if (json_) {
      PrintJson({{"backend", device.backend},
                 {"device", device.name},
                 {"perplexity", result.value},
                 {"standard_error", result.standard_error},
                 {"context", context_},
                 {"windows", result.windows},
                 {"scored_tokens", result.scored_tokens},
                 {"tokens_per_second", tokens_per_second}});
      return;
    }
    PrintLine(absl::StrFormat("perplexity %.4f +/- %.4f", result.value, result.standard_error));
    PrintLine(absl::StrFormat("%s scored in %s of %d, read at %.1f tokens a second on %s",
                              Counted(result.scored_tokens, "token", "tokens"),
                              Counted(result.windows, "window", "windows"), context_,
                              tokens_per_second, device.name));
  }

  std::string path_;
  std::string file_;
  LanguageModelOptions loading_;
  std::optional<std::int64_t> given_context_;
  std::int64_t context_ = 0;
  std::optional<std::int64_t> windows_;
  bool json_ = false;
  ModelOptions options_;
};

}  // namespace

std::unique_ptr<Command> MakePerplexityCommand() { return std::make_unique<Perplexity>(); }

}  // namespace nybble::cli
