#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/whole_file.h"
#include "models/engine/options.h"
#include "tools/cli/command.h"
#include "tools/cli/model_options.h"
#include "tools/cli/output.h"
#include "tools/cli/sampling_options.h"
#include "tools/cli/stopwatch.h"

namespace nybble::cli {
namespace {

constexpr std::int64_t kDefaultTokens = 256;

struct Generation {
  Output output = {};         // It is not finished if standard output was closed.
  double prompt_seconds = 0;  // Until the first token, which the prompt's pass gives.
  double step_seconds = 0;    // For all the others, without the time to print them.
};

const char* NameOf(Finish finish) {
  if (finish == Finish::kEnd) return "end";
  if (finish == Finish::kStop) return "stop";
  return finish == Finish::kContext ? "context" : "length";
}

bool HasPipedInput() {
  struct stat input = {};
  return fstat(STDIN_FILENO, &input) == 0 && (S_ISFIFO(input.st_mode) || S_ISREG(input.st_mode));
}

// Templates part their turns with special tokens, or in the oldest models with a plain [INST].
bool IgnoresTemplate(const models::Tokenizer& tokenizer, std::span<const Token> prompt,
                     std::string_view text) {
  if (tokenizer.chat_template().empty() || text.find("[INST]") != std::string_view::npos)
    return false;
  return std::ranges::none_of(
      prompt, [&](Token token) { return token != tokenizer.bos() && tokenizer.IsSpecial(token); });
}

class Generate final : public Command {
 public:
  Usage Describe() override {
    Usage usage = {
        "generate",
        "Continue a text with a model",
        {GgufArgument(&path_),
         {"--prompt", "The text to continue (default: what is piped in)", &given_prompt_},
         {"--file", "A file that holds the prompt", &file_},
         {"--literal", "Take special tokens such as <|im_start|> in the prompt as text", &literal_},
         {"-n,--tokens", "The most tokens to generate (default: 256, or as many as fit)", &tokens_},
         Within(1, kMostTokens,
                {"--context", "The most tokens in all (default: what the model was trained on)",
                 &context_}),
         {.name = "--stop",
          .help = "End the text before this; it may be given again",
          .target = &stops_,
          .keeps_commas = true},
         {"--ignore-end", "Go on after a token that ends the text", &ignore_end_},
         {"--no-echo", "Do not print the prompt", &no_echo_},
         Within(0, models::kMostDraftTokens,
                {"--draft-tokens",
                 "The most guesses that a step checks, from the text's repeats or a --draft-model; "
                 "0 is none, or 4 with one",
                 &options_.draft_tokens}),
         {"--draft-model", "A smaller model of the same vocabulary, which guesses the next tokens",
          &draft_path_},
         SplittingRuleArgument(&loading_.splitting_rule),
         LoraArgument(&loading_.lora),
         JsonArgument(&json_)}};
    sampling_.AddArguments(usage.arguments);
    options_.AddArguments(usage.arguments);
    return usage;
  }

  absl::Status Run() override {
    NYBBLE_RETURN_IF_ERROR(CheckArguments());
    Request request = {.stop = stops_, .stop_at_end = !ignore_end_};
    NYBBLE_ASSIGN_OR_RETURN(request.sampling, sampling_.Read());
    NYBBLE_ASSIGN_OR_RETURN(const models::OpenModel model, OpenModel(path_, loading_));
    if (!draft_path_.empty()) {
      NYBBLE_ASSIGN_OR_RETURN(options_.draft_model,
                              OpenModel(draft_path_, {.splitting_rule = loading_.splitting_rule}));
    }
    NYBBLE_ASSIGN_OR_RETURN(prompt_, ReadPrompt());
    const std::int64_t context = context_.value_or(model.checkpoint.config.trained_context);
    RemarkOnContext(model, context);
    NYBBLE_ASSIGN_OR_RETURN(request.prompt, Encode(*model.tokenizer, context));
    if (!json_ && IgnoresTemplate(*model.tokenizer, request.prompt, prompt_)) {
      Remark("the prompt does not use this model's chat template; to talk to it, use nybble chat");
    }
    if (!json_ && model.suggested.ok()) sampling_.RemarkOn(*model.suggested);
    // The last token is never read, so it needs no room.
    const std::int64_t room = context - std::ssize(request.prompt) + 1;
    request.most_tokens = tokens_.value_or(std::min(kDefaultTokens, room));
    const std::int64_t needed =
        context - room + std::clamp<std::int64_t>(request.most_tokens, 1, room);
    NYBBLE_ASSIGN_OR_RETURN(
        RunningModel running,
        RunningModel::Start(model, options_,
                            {.context = needed, .sequences = 1, .reuse_prefixes = false}));
    NYBBLE_ASSIGN_OR_RETURN(const Generation result, Continue(running.engine, request));
    Report(running.backend->Describe(), request, result);
    if (result.output.finish != Finish::kContext) return absl::OkStatus();
    return ResourceExhausted("the context of %d tokens is full after %d of %d; see --context",
                             context, result.output.tokens.size(), request.most_tokens);
  }

 private:
  absl::Status CheckArguments() const {
    if (!given_prompt_.value_or("").empty() && !file_.empty())
      return BadUsage("--prompt cannot go with --file");
    if (tokens_ && (tokens_ < 0 || tokens_ > kMostTokens)) {
      return BadUsage("-n: %d is not from 0 to %d", *tokens_, kMostTokens);
    }
    if (std::ranges::count(stops_, "") != 0) return BadUsage("--stop cannot be empty");
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> ReadPrompt() const {
    if (!file_.empty()) return ReadTextFile(file_);
    if (!given_prompt_ && HasPipedInput()) return ReadTextFile("-");
    return given_prompt_.value_or("");
  }

  absl::StatusOr<std::vector<Token>> Encode(const models::Tokenizer& tokenizer,
                                            std::int64_t context) const {
    const TextPiece piece = {prompt_, /*is_template=*/!literal_};
    // Enough to tell that it does not fit.
    NYBBLE_ASSIGN_OR_RETURN(std::vector<Token> tokens,
                            tokenizer.EncodePrompt({&piece, 1}, context + 1));
    if (tokens.empty()) return BadUsage("this model has no token to start with; give --prompt");
    if (std::ssize(tokens) <= context) return tokens;
    return ResourceExhausted(
        "the prompt has more than the %d tokens that the context holds; see --context", context);
  }

  absl::StatusOr<Generation> Continue(Engine& engine, const Request& request) const {
    NYBBLE_RETURN_IF_ERROR(engine.Submit(request).status());
    Generation result;
    Output& whole = result.output;
    std::optional<Progress> progress(std::in_place);
    for (bool is_open = true; is_open && !whole.is_finished();) {
      const bool is_reading = whole.tokens.empty();
      if (is_reading) {
        progress->Show(whole.read_tokens, std::ssize(request.prompt), "reading the prompt");
      }
      const Stopwatch stopwatch;
      NYBBLE_ASSIGN_OR_RETURN(const std::vector<Output> outputs, engine.Step());
      const Output& output = outputs.front();
      if (output.read_tokens != 0) {
        (is_reading ? result.prompt_seconds : result.step_seconds) += stopwatch.seconds();
      }
      whole.Append(output);
      if (!output.status.ok() || (output.tokens.empty() && !output.is_finished())) continue;
      if (json_) {
        progress->Show(std::ssize(whole.tokens), request.most_tokens, "generating");
        continue;
      }
      progress.reset();
      if (is_reading && !no_echo_) PrintText(prompt_);
      is_open = PrintText(output.text);
    }
    if (!progress) PrintText("\n");
    NYBBLE_RETURN_IF_ERROR(whole.status);
    return result;
  }

  void Report(const DeviceDescription& device, const Request& request,
              const Generation& result) const {
    const std::vector<Token>& prompt = request.prompt;
    const Output& output = result.output;
    // NaN, which is null in JSON, stands for a speed that was not measured.
    const auto speed = [](std::int64_t tokens, double seconds) {
      return seconds > 0 ? static_cast<double>(tokens) / seconds : NAN;
    };
    const double prompt_speed = speed(std::ssize(prompt), result.prompt_seconds);
    const double step_speed = speed(std::ssize(output.tokens) - 1, result.step_seconds);
    if (json_) {
      PrintJson({{"backend", device.backend},
                 {"device", device.name},
                 {"prompt_tokens", prompt},
                 {"tokens", output.tokens},
                 {"text", output.text},
                 {"stop", NameOf(output.finish)},
                 {"seed", static_cast<std::int64_t>(request.sampling.seed.value_or(0))},
                 {"drafted_tokens", output.drafted_tokens},
                 {"accepted_tokens", output.accepted_tokens},
                 {"prompt_tokens_per_second", prompt_speed},
                 {"tokens_per_second", step_speed}});
      return;
    }
    // A failure gets standard error to itself.
    if (output.finish == Finish::kContext || !output.is_finished()) return;
    const auto part = [](std::int64_t tokens, double per_second) {
      return Counted(tokens, "token", "tokens") +
             (std::isnan(per_second) ? ""
                                     : absl::StrFormat(" at %.1f tokens a second", per_second));
    };
    std::cerr << "read " << part(std::ssize(prompt), prompt_speed) << ", generated "
              << part(std::ssize(output.tokens), step_speed);
    if (output.drafted_tokens != 0) {
      std::cerr << ", accepted " << output.accepted_tokens << " of " << output.drafted_tokens
                << " drafted";
    }
    std::cerr << '\n';
  }

  std::string path_;
  std::string draft_path_;
  std::optional<std::string> given_prompt_;
  std::string file_;
  std::string prompt_;  // From either of those, or from standard input.
  LanguageModelOptions loading_;
  bool literal_ = false;
  std::optional<std::int64_t> tokens_;
  std::optional<std::int64_t> context_;
  SamplingOptions sampling_;
  std::vector<std::string> stops_;
  bool ignore_end_ = false;
  bool no_echo_ = false;
  bool json_ = false;
  ModelOptions options_;
};

}  // namespace

std::unique_ptr<Command> MakeGenerateCommand() { return std::make_unique<Generate>(); }

}  // namespace nybble::cli
