// Runs the command that NYBBLE_COMMAND names, as a user would.

#ifndef NYBBLE_TESTS_TOOLS_CLI_COMMAND_FIXTURE_H_
#define NYBBLE_TESTS_TOOLS_CLI_COMMAND_FIXTURE_H_

#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "tests/formats/test_files.h"

namespace nybble::testing {

using Json = nlohmann::json;
using Arguments = std::vector<std::string>;
using Limits = std::vector<std::pair<int, rlim_t>>;

struct Outcome {
  int exit_status = -1;  // Stays so after a signal.
  std::string out = {};
  std::string err = {};
  double cpu_seconds = 0;
};

class CommandFixture : public ::testing::Test {
 protected:
  Outcome Run(Arguments arguments, const Limits& limits = {}) {
    const char* command = std::getenv("NYBBLE_COMMAND");
    arguments.insert(arguments.begin(), command != nullptr ? command : "build/tools/nybble");
    std::vector<char*> argv;
    for (std::string& argument : arguments) argv.push_back(argument.data());
    argv.push_back(nullptr);
    const std::string out = streams_.Write("out", "");
    const std::string err = streams_.Write("err", "");
    const std::string in = streams_.Write("in", standard_input_);
    const pid_t child = fork();
    if (child == 0) {
      dup2(open(in.c_str(), O_RDONLY), STDIN_FILENO);
      dup2(open(out.c_str(), O_WRONLY), STDOUT_FILENO);
      dup2(open(err.c_str(), O_WRONLY), STDERR_FILENO);
      for (const auto& [resource, most] : limits) {
        const rlimit limit = {most, most};
        setrlimit(resource, &limit);
      }
      execv(argv[0], argv.data());
      _exit(127);
    }
    int status = 0;
    rusage usage = {};
    wait4(child, &status, 0, &usage);
    const auto seconds = [](timeval time) { return time.tv_sec + time.tv_usec * 1e-6; };
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, ReadFile(out), ReadFile(err),
            seconds(usage.ru_utime) + seconds(usage.ru_stime)};
  }

  Json RunForJson(Arguments arguments, int exit_status = 0) {
    arguments.emplace_back("--json");
    const Outcome outcome = Run(arguments);
    EXPECT_EQ(outcome.exit_status, exit_status) << outcome.err;
    return Json::parse(outcome.out);
  }

  static void ExpectOneLine(const Outcome& outcome, int exit_status, const std::string& cause) {
    EXPECT_EQ(outcome.exit_status, exit_status);
    EXPECT_THAT(outcome.err, ::testing::HasSubstr(cause));
    EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << outcome.err;
  }

  std::string standard_input_;

 private:
  TempFolder streams_;
};

}  // namespace nybble::testing

#endif  // NYBBLE_TESTS_TOOLS_CLI_COMMAND_FIXTURE_H_
