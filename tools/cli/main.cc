#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <memory>
#include <string_view>
#include <type_traits>
#include <variant>

#include "absl/strings/str_format.h"
#include "nybble/version.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"

namespace nybble::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

int Fail(int exit_status, std::string_view message) {
  Remark(message);
  return exit_status;
}

void AddArgument(const Argument& argument, CLI::App& parser) {
  const auto add = [&]<typename T>(T* target) {
    if constexpr (std::is_same_v<T, bool>) {
      return parser.add_flag(argument.name, *target, argument.help);
    } else {
      CLI::Option* option = parser.add_option(argument.name, *target, argument.help);
      if constexpr (requires { target->push_back({}); } && !std::is_same_v<T, std::string>) {
        option->allow_extra_args(false);
        if (!argument.keeps_commas) option->delimiter(',');
        if (target->empty()) return option;
      }
      return option->capture_default_str();
    }
  };
  CLI::Option* option = std::visit(add, argument.target)->required(argument.required);
  if (!argument.choices.empty()) option->check(CLI::IsMember(argument.choices));
  if (const auto range = argument.range)
    option->check(CLI::Range(range->first, range->second).description(""));
}

int Main(int argc, char** argv) {
  CLI::App parser("Multiplies activations by quantized LLM weights.", "nybble");
  parser.set_version_flag("--version", NYBBLE_VERSION);
  parser.require_subcommand(0, 1);
  const std::unique_ptr<Command> commands[] = {
      MakeDevicesCommand(), MakeInspectCommand(),  MakeMatmulCommand(),    MakeVerifyCommand(),
      MakeBenchCommand(),   MakeGenerateCommand(), MakePerplexityCommand()};
  Command* chosen = nullptr;
  for (const std::unique_ptr<Command>& command : commands) {
    const Command::Usage usage = command->Describe();
    CLI::App* subcommand = parser.add_subcommand(usage.name, usage.summary);
    subcommand->callback([&chosen, &command] { chosen = command.get(); });
    for (const Argument& argument : usage.arguments) AddArgument(argument, *subcommand);
  }
  // The Python package's `nybble` takes these for itself, and hands all others to this program.
  const CLI::App* in_python[] = {
      parser.add_subcommand("chat", "Talk to a model (needs Python)")->prefix_command(),
      parser.add_subcommand("serve", "Serve OpenAI's API (needs Python)")->prefix_command()};
  try {
    parser.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return parser.exit(help);
  } catch (const CLI::ParseError& error) {
    return Fail(kBadUsage, std::string(error.what()) + " (see --help)");
  }
  for (const CLI::App* subcommand : in_python) {
    if (!subcommand->parsed()) continue;
    return Fail(kFailure, absl::StrFormat("%1$s is in the Python package: use tools/run %1$s, or "
                                          "pip install '.[serve]'",
                                          subcommand->get_name()));
  }
  if (chosen == nullptr) {
    std::cerr << parser.help();
    return kBadUsage;
  }
  const absl::Status status = CatchOutOfMemory([&] { return chosen->Run(); });
  const bool printed = std::cout.flush().good();
  if (!status.ok()) {
    return Fail(status.code() == BadUsage.code ? kBadUsage : kFailure, MessageOf(status));
  }
  return printed ? 0 : Fail(kFailure, "cannot write to standard output");
}

}  // namespace
}  // namespace nybble::cli

int main(int argc, char** argv) {
  try {
    return nybble::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    return nybble::cli::Fail(nybble::cli::kFailure, error.what());
  }
}
