#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <string_view>

#include "base/arithmetic.h"
#include "models/blocks/kv_cache.h"
#include "models/checkpoints/random_models.h"
#include "models/engine/cache_size.h"
#include "nybble/extensions.h"
#include "nybble/model_file.h"
#include "tools/bench/options.h"
#include "tools/cli/model_options.h"
#include "tools/cli/output.h"
#include "tools/cli/stopwatch.h"

namespace nybble::bench {
namespace {

// What a sequence may generate while the others are starting.
constexpr std::int64_t kSpareSteps = 16;

struct Test {
  bool is_prompt = false;   // Otherwise the tokens go one at a time, with a wait after each.
  std::int64_t tokens = 0;  // Of each sequence.
  std::int64_t depth = 0;   // The tokens that are in each context beforehand.
  std::int64_t sequences = 1;
  std::vector<double> speeds = {};     // Tokens a second, for each repetition.
  std::optional<double> ceiling = {};  // Those of only reading the weights.

  const char* name() const { return is_prompt ? "prompt" : "generate"; }
  double mean() const {
    return std::accumulate(speeds.begin(), speeds.end(), 0.0) / static_cast<double>(speeds.size());
  }
  double deviation() const {
    double squares = 0;
    for (const double speed : speeds) squares += (speed - mean()) * (speed - mean());
    return std::sqrt(squares / std::max(1.0, static_cast<double>(speeds.size()) - 1));
  }
};

absl::StatusOr<models::Checkpoint> OpenCheckpoint(const std::string& model) {
  absl::StatusOr<models::Checkpoint> random = models::RandomCheckpoint(model);
  if (!absl::IsNotFound(random.status())) return random;
  const absl::StatusOr<ModelFile> file = ModelFile::Open(model);
  if (absl::IsNotFound(file.status())) {
    return NotFound("%s; --model takes %s, a GGUF file or a folder", file.status().message(),
                    models::RandomModelNames());
  }
  NYBBLE_RETURN_IF_ERROR(file.status());
  return models::ReadCheckpoint(*file);
}

// Times tests through an engine's public calls. Every token is random, so that experts are chosen
// as variously as in real use. The contexts that a test starts from are cached prefixes.
class Timer {
 public:
  Timer(cli::RunningModel& running, std::int64_t waiting) : running_(running), waiting_(waiting) {}

  absl::Status Time(std::int64_t repetitions, Test& test) {
    cli::Progress progress;
    const std::string what = absl::StrFormat("%s at a depth of %d", test.name(), test.depth);
    progress.Show(0, repetitions, what);
    contexts_.resize(test.sequences);
    for (std::vector<Token>& context : contexts_) {
      context.resize(std::min(std::ssize(context), test.depth));
      context = Extended(context, test.depth - std::ssize(context));
    }
    NYBBLE_RETURN_IF_ERROR(TimePrompts(1).status());
    // The first warms up.
    for (std::int64_t done = -1; done < repetitions; ++done) {
      progress.Show(std::max<std::int64_t>(done, 0), repetitions, what);
      const std::int64_t tokens =
          done < 0 && !test.is_prompt ? std::min(kWarmingSteps, test.tokens) : test.tokens;
      NYBBLE_ASSIGN_OR_RETURN(const double speed,
                              test.is_prompt ? TimePrompts(tokens) : TimeSteps(tokens));
      if (done >= 0) test.speeds.push_back(speed);
    }
    return absl::OkStatus();
  }

 private:
  static constexpr std::int64_t kWarmingSteps = 2;  // The second is captured.

  std::vector<Token> Extended(std::vector<Token> tokens, std::int64_t more) {
    for (; more > 0; --more) {
      tokens.push_back(static_cast<Token>(random_() % running_.model.vocabulary_size()));
    }
    return tokens;
  }

  absl::StatusOr<std::vector<Output>> Step() {
    NYBBLE_ASSIGN_OR_RETURN(std::vector<Output> outputs, running_.engine.Step());
    for (const Output& output : outputs) {
      if (output.finish == Finish::kFailed) return output.status;
    }
    return outputs;
  }

  // It counts the tokens that were really read, which may include the end of a context.
  absl::StatusOr<double> TimePrompts(std::int64_t tokens) {
    for (const std::vector<Token>& context : contexts_) {
      NYBBLE_RETURN_IF_ERROR(
          running_.engine.Submit({.prompt = Extended(context, tokens), .most_tokens = 1}).status());
    }
    std::int64_t read = 0;
    const cli::Stopwatch stopwatch;
    while (!running_.engine.IsIdle()) {
      NYBBLE_ASSIGN_OR_RETURN(const std::vector<Output> outputs, Step());
      for (const Output& output : outputs) {
        if (output.is_finished()) read += output.read_tokens - output.reused_tokens;
      }
    }
    return static_cast<double>(read) / stopwatch.seconds();
  }

  absl::StatusOr<double> TimeSteps(std::int64_t steps) {
    Engine& engine = running_.engine;
    const std::int64_t sequences = std::ssize(contexts_);
    std::vector<RequestId> ids;
    for (std::int64_t i = 0; i < sequences + waiting_; ++i) {
      NYBBLE_ASSIGN_OR_RETURN(ids.emplace_back(),
                              engine.Submit({.prompt = Extended(contexts_[i % sequences], 1),
                                             .forced = Extended({}, steps + kSpareSteps)}));
    }
    // They must all have read the ends of their contexts first.
    const auto step_all = [&]() -> absl::StatusOr<bool> {
      NYBBLE_ASSIGN_OR_RETURN(const std::vector<Output> outputs, Step());
      const auto goes_on = [](const Output& each) {
        return !each.tokens.empty() && !each.is_finished();
      };
      return std::ranges::count_if(outputs, goes_on) == sequences;
    };
    for (bool have_begun = false; !have_begun && !engine.IsIdle();) {
      NYBBLE_ASSIGN_OR_RETURN(have_begun, step_all());
    }
    const cli::Stopwatch stopwatch;
    for (std::int64_t step = 0; step < steps; ++step) {
      NYBBLE_ASSIGN_OR_RETURN(const bool is_whole, step_all());
      if (!is_whole)
        return cli::BadUsage("%d sequences cannot start together; raise --batch", sequences);
    }
    const double speed = static_cast<double>(steps * sequences) / stopwatch.seconds();
    for (const RequestId id : ids) engine.Cancel(id);
    NYBBLE_RETURN_IF_ERROR(Step().status());
    return speed;
  }

  cli::RunningModel& running_;
  std::int64_t waiting_;
  std::mt19937 random_;
  std::vector<std::vector<Token>> contexts_;
};

// The bytes of weights that one token of one sequence needs.
double WeightBytesOfAToken(const models::Checkpoint& checkpoint) {
  const bool is_tied = !checkpoint.tensors.contains("output.weight");
  double bytes = 0;
  for (const auto& [name, source] : checkpoint.tensors) {
    const bool is_output = is_tied && name == "token_embd.weight";
    if (name.ends_with("token_embd.weight") && !is_output) continue;
    const WeightsInfo& info = source.info();
    const std::int64_t matrices = info.experts > 1 ? checkpoint.config.experts.top : 1;
    bytes += static_cast<double>(matrices * info.outputs * RowBytes(info));
  }
  return bytes;
}

// The tokens a second at which a CPU only reads them. Empty if memory is too short to find out.
absl::StatusOr<std::optional<double>> ReadCeiling(ComputeBackend& backend, double token_bytes) {
  constexpr double kBeyondEveryCache = 2.0 * (1 << 30);
  auto* probe = backend.FindExtension<ReadProbe>();
  if (probe == nullptr || backend.Describe().backend != "cpu") return std::nullopt;
  const auto words = static_cast<std::int64_t>(std::min(token_bytes, kBeyondEveryCache) / 4) + 1;
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t free_bytes, models::FreeBytesOf(backend));
  if (free_bytes / 2 < 4 * words) return std::nullopt;
  NYBBLE_ASSIGN_OR_RETURN(const Buffer buffer, backend.Allocate(4 * words));
  NYBBLE_ASSIGN_OR_RETURN(Stream stream, backend.CreateStream());
  NYBBLE_RETURN_IF_ERROR(stream.Run(Fill{.to = buffer.View(DType::kI32, 1, words), .value = 1}));
  std::array<double, 15> seconds = {};
  for (double& each : seconds) {
    const cli::Stopwatch stopwatch;
    NYBBLE_RETURN_IF_ERROR(probe->Read(stream, buffer.bytes()));
    NYBBLE_RETURN_IF_ERROR(stream.Synchronize());
    each = stopwatch.seconds();
  }
  std::ranges::sort(seconds);
  return static_cast<double>(buffer.size()) / seconds[seconds.size() / 2] / token_bytes;
}

// With --sequences, they generate after their prompts.
std::vector<Test> ListTests(const Options& given) {
  const std::int64_t prompt = given.prompt_tokens.value_or(given.quick ? 64 : 512);
  const std::int64_t generated = given.generated_tokens.value_or(given.quick ? 16 : 128);
  const auto or_else = [](const std::vector<std::int64_t>& values, std::int64_t only) {
    return values.empty() ? std::vector{only} : values;
  };
  std::vector<Test> tests;
  for (const std::int64_t depth : or_else(given.depths, 0)) {
    for (const std::int64_t sequences : or_else(given.sequences, 1)) {
      const std::int64_t read = given.sequences.empty() ? 0 : prompt;
      if (prompt != 0) tests.push_back({true, prompt, depth, sequences});
      if (generated != 0) tests.push_back({false, generated, depth + read, sequences});
    }
  }
  return tests;
}

// An engine that holds the largest test whole, so that nothing waits for pages.
EngineOptions SizesFor(const std::vector<Test>& tests) {
  EngineOptions sizes = {.sequences = 1};
  for (const Test& test : tests) {
    sizes.context = std::max(sizes.context, test.depth + test.tokens + kSpareSteps);
    sizes.sequences = std::max(sizes.sequences, test.sequences);
  }
  sizes.cache_tokens =
      sizes.sequences * (RoundUp(sizes.context, models::kPageTokens) + models::kPageTokens);
  return sizes;
}

void PrintAsJson(cli::Json report, const std::vector<Test>& tests) {
  for (const Test& test : tests) {
    report["results"].push_back({{"test", test.name()},
                                 {"tokens", test.tokens},
                                 {"depth", test.depth},
                                 {"sequences", test.sequences},
                                 {"tokens_per_second", test.mean()},
                                 {"deviation", test.deviation()},
                                 {"samples", test.speeds}});
    if (test.ceiling) report["results"].back()["read_ceiling"] = *test.ceiling;
  }
  cli::PrintJson(report);
}

void PrintAsTable(const std::vector<Test>& tests) {
  std::vector<std::vector<std::string>> rows = {
      {"test", "tokens", "depth", "sequences", "tokens/s", "+/-"}};
  const bool has_ceilings =
      std::ranges::any_of(tests, [](const Test& test) { return test.ceiling.has_value(); });
  if (has_ceilings) rows.front().emplace_back("of read");
  for (const Test& test : tests) {
    rows.push_back({test.name(), std::to_string(test.tokens), std::to_string(test.depth),
                    std::to_string(test.sequences), absl::StrFormat("%.2f", test.mean()),
                    absl::StrFormat("%.2f", test.deviation())});
    if (!has_ceilings) continue;
    rows.back().push_back(
        test.ceiling ? absl::StrFormat("%.0f%%", 100 * test.mean() / *test.ceiling) : "");
  }
  cli::PrintTable(has_ceilings ? "lrrrrrr" : "lrrrrr", rows);
}

}  // namespace

absl::Status BenchWholeModel(const Options& given) {
  if (given.prompt_tokens == 0 && given.generated_tokens == 0) {
    return cli::BadUsage("with no prompt and no generated tokens there is nothing to time");
  }
  if (!given.model.empty() || !given.formats.empty() || !given.shapes.empty() ||
      !given.rows.empty() || given.experts || given.top || given.elementwise || given.act_order ||
      !given.kernels.empty() || !given.skipped.empty() || given.milliseconds ||
      !given.plot.empty()) {
    return cli::BadUsage("--model cannot go with MODEL or the options for single products");
  }
  if (given.activations.size() > 1) return cli::BadUsage("--model takes one type of --activations");
  cli::ModelOptions options = {.backend = given.backend,
                               .threads = given.threads,
                               .precision = given.precision,
                               .batch_invariant = given.batch_invariant,
                               .gpu_memory = given.gpu_memory};
  if (!given.cache.empty()) options.cache = given.cache;
  if (!given.activations.empty()) options.activations = given.activations.front();
  options.batch = given.batch.value_or(options.batch);
  if (given.waiting && given.sequences.size() > 1) {
    return cli::BadUsage("--waiting takes one number of --sequences");
  }
  std::vector<Test> tests = ListTests(given);

  NYBBLE_ASSIGN_OR_RETURN(const models::Checkpoint checkpoint, OpenCheckpoint(given.whole_model));
  NYBBLE_ASSIGN_OR_RETURN(cli::RunningModel running,
                          cli::RunningModel::Start({checkpoint}, options, SizesFor(tests)));
  Timer timer(running, given.waiting.value_or(0));
  for (Test& test : tests) {
    NYBBLE_RETURN_IF_ERROR(timer.Time(given.repetitions.value_or(given.quick ? 2 : 5), test));
    if (test.is_prompt || test.sequences != 1) continue;
    NYBBLE_ASSIGN_OR_RETURN(test.ceiling,
                            ReadCeiling(*running.backend, WeightBytesOfAToken(checkpoint)));
  }

  const DeviceDescription& device = running.backend->Describe();
  if (given.json) {
    PrintAsJson({{"backend", device.backend},
                 {"device", device.name},
                 {"threads", device.host_threads},
                 {"model", given.whole_model},
                 {"bytes", checkpoint.bytes()},
                 {"activations", options.activations}},
                tests);
    return absl::OkStatus();
  }
  const std::string threads =
      device.host_threads != 0 ? ", " + cli::Counted(device.host_threads, "thread", "threads") : "";
  cli::PrintLine(absl::StrFormat("%s (%s) on %s%s", given.whole_model,
                                 cli::HumanBytes(checkpoint.bytes()), device.name, threads));
  cli::PrintLine();
  PrintAsTable(tests);
  return absl::OkStatus();
}

}  // namespace nybble::bench
