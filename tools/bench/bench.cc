// `nybble bench`: chooses one of its four modes.

#include "base/status.h"
#include "tools/bench/options.h"
#include "tools/bench/whole_model.h"
#include "tools/cli/command.h"

namespace nybble::cli {
namespace {

class BenchCommand final : public Command {
 public:
  Usage Describe() override {
    Usage usage = {"bench",
                   "Time products beside the machine's ceilings and ggml, or a whole model",
                   options_.Arguments()};
    whole_model_.AddArguments(usage.arguments);
    return usage;
  }

  absl::Status Run() override {
    NYBBLE_RETURN_IF_ERROR(whole_model_.CheckArguments());
    if (whole_model_.is_chosen()) return whole_model_.Run(options_);
    NYBBLE_RETURN_IF_ERROR(options_.CheckRanges());
    const bool experts = options_.experts.has_value();
    if (options_.top && !experts) return BadUsage("--top needs --experts");
    if (experts && options_.elementwise) return BadUsage("--experts cannot go with --elementwise");
    if ((experts || options_.elementwise) && !(options_.model.empty() && options_.plot.empty())) {
      return BadUsage("--experts and --elementwise cannot go with a model or --plot");
    }
    const auto mode = experts                ? bench::BenchExperts
                      : options_.elementwise ? bench::BenchElementwise
                                             : bench::BenchProducts;
    return CatchOutOfMemory([&] { return mode(options_); });
  }

 private:
  bench::Options options_;
  bench::WholeModel whole_model_;
};

}  // namespace

std::unique_ptr<Command> MakeBenchCommand() { return std::make_unique<BenchCommand>(); }

}  // namespace nybble::cli
