// Runs the conformance suite on every backend that is present, or on `--backend NAME`. A missing
// one is skipped, unless NYBBLE_REQUIRE lists it. `--large` adds the cases meant for a GPU, and
// `--small` leaves them out on one, for tools that slow its kernels a thousandfold.
// `--except` narrows whatever filter is set, where --gtest_filter would replace GTEST_FILTER.

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "nybble/registry.h"
#include "nybble/testing/conformance.h"

namespace {

class MissingBackend : public testing::Test {
 public:
  MissingBackend(absl::Status reason, bool required)
      : reason_(std::move(reason)), required_(required) {}

  void TestBody() override {
    if (!required_) GTEST_SKIP() << reason_;
    FAIL() << reason_;
  }

 private:
  absl::Status reason_;
  bool required_;
};

void Register(const std::string& name, const std::set<std::string>& required,
              std::optional<bool> large) {
  const std::string kind = name.substr(0, name.find(':'));
  const bool is_gpu = kind == "cuda" || kind == "hip";
  const absl::Status status = nybble::CreateBackend(name).status();
  if (status.ok()) {
    nybble::testing::RegisterConformanceTests(
        {.name = kind,
         .create = [=] { return nybble::CreateBackend(name); },
         .large_cases = large.value_or(is_gpu)});
    return;
  }
  const bool fails =
      required.contains(kind) || absl::IsNotFound(status) || absl::IsInternal(status);
  testing::RegisterTest((kind + "/Backend").c_str(), "IsPresent", nullptr, nullptr, __FILE__,
                        __LINE__, [=] { return new MissingBackend(status, fails); });
}

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const char* listed = std::getenv("NYBBLE_REQUIRE");
  const std::set<std::string> required =
      absl::StrSplit(listed != nullptr ? listed : "", ',', absl::SkipEmpty());
  std::set<std::string> names = required;
  std::vector<std::string> arguments(argv + 1, argv + argc);
  std::optional<bool> large;
  if (std::erase(arguments, "--large") != 0) large = true;
  if (std::erase(arguments, "--small") != 0) large = false;
  if (arguments.size() >= 2 && arguments.end()[-2] == "--except") {
    const std::string filter = GTEST_FLAG_GET(filter);
    GTEST_FLAG_SET(filter,
                   filter + (absl::StrContains(filter, '-') ? ":" : "-") + arguments.back());
    arguments.resize(arguments.size() - 2);
  }
  if (arguments.size() == 2 && arguments[0] == "--backend") {
    names = {arguments[1]};
  } else if (arguments.empty()) {
    for (const nybble::BackendInfo& backend : nybble::ListBackends()) names.insert(backend.name);
  } else {
    std::cerr << "usage: " << argv[0]
              << " [--backend NAME] [--large | --small] [--except PATTERNS] [GoogleTest's flags]\n";
    return 2;
  }
  for (const std::string& name : names) Register(name, required, large);
  const int result = RUN_ALL_TESTS();
  // A filter must not hide that a required backend is missing.
  for (const std::string& name : names) {
    if (required.contains(name) && !nybble::CreateBackend(name).ok()) return 1;
  }
  return result;
}
