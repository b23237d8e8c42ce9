// `nybble bench`: chooses one of its four modes.

#include "tools/bench/options.h"
#include "tools/cli/command.h"

namespace nybble::cli {
namespace {

class BenchCommand final : public Command {
 public:
  Usage Describe() override {
    return {"bench", "Time products beside the machine's ceilings and ggml, or a whole model",
            options_.Arguments()};
  }

  absl::Status Run() override {
    if (!options_.whole_model.empty()) return bench::BenchWholeModel(options_);
    if (options_.prompt_tokens || options_.generated_tokens || !options_.depths.empty() ||
        !options_.sequences.empty() || options_.waiting || !options_.cache.empty() ||
        !options_.gpu_memory.empty() || options_.repetitions || options_.batch) {
      return BadUsage(
          "--prompt-tokens, --generated-tokens, --depth, --sequences, --waiting, --cache, "
          "--gpu-memory, "
          "--repetitions and --batch need --model");
    }
    const bool experts = options_.experts.has_value();
    if (options_.top && !experts) return BadUsage("--top needs --experts");
    if (experts && options_.elementwise) return BadUsage("--experts cannot go with --elementwise");
    if ((experts || options_.elementwise) && !(options_.model.empty() && options_.plot.empty())) {
      return BadUsage("--experts and --elementwise cannot go with a model or --plot");
    }
    if (experts) return bench::BenchExperts(options_);
    return options_.elementwise ? bench::BenchElementwise(options_)
                                : bench::BenchProducts(options_);
  }

 private:
  bench::Options options_;
};

}  // namespace

std::unique_ptr<Command> MakeBenchCommand() { return std::make_unique<BenchCommand>(); }

}  // namespace nybble::cli
