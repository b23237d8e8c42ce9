// What a config.json means by a key that is missing, and by one that is null.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "models/architectures/architecture.h"
#include "tests/formats/test_files.h"
#include "tests/support/status_matchers.h"

namespace nybble::testing {
namespace {

absl::StatusOr<models::Config> ConfigIn(const std::string& text) {
  std::vector<std::string> null_keys;
  NYBBLE_ASSIGN_OR_RETURN(const Metadata json,
                          ReadJsonMetadata(TempFolder().Write("config.json", text), &null_keys));
  models::Keys keys(json, "", null_keys);
  NYBBLE_ASSIGN_OR_RETURN(const auto* architecture, models::FindModelType(keys.Text("model_type")));
  models::Config config = architecture->read_json(keys);
  NYBBLE_RETURN_IF_ERROR(keys.status());
  return config;
}

// As make_config_defaults.py writes them.
std::string SizesOf(const models::Config& config) {
  const models::LayerConfig& last = config.layers.back();
  const auto& net = config.layers.front().delta_net;
  int windows = 0;
  for (const models::LayerConfig& layer : config.layers) windows += layer.window;
  return absl::StrFormat(
      "layers=%d width=%d hidden=%d context=%d epsilon=%g heads=%d kv_heads=%d head=%d rotated=%d "
      "base=%g windows=%d delta_channels=%d experts=%d top=%d expert_width=%d",
      config.layers.size(), config.width, last.hidden_width, config.trained_context, config.epsilon,
      last.heads, last.kv_heads, last.head_size, last.rope.rotated_size, last.rope.base, windows,
      net ? net->channels() : 0, config.experts.count, config.experts.top,
      last.has_experts ? config.experts.hidden_width : 0);
}

TEST(ConfigDefaults, AreThoseOfTransformers) {
  const std::vector<std::string> lines =
      absl::StrSplit(ReadFile(Fixture("config_defaults.txt")), '\n', absl::SkipEmpty());
  ASSERT_GT(lines.size(), 20);
  for (const std::string& line : lines) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(line, '\t');
    ASSERT_OK_AND_ASSIGN(const models::Config config, ConfigIn(parts.first));
    EXPECT_EQ(SizesOf(config), parts.second) << parts.first;
  }
}

TEST(ConfigDefaults, OfTwoMembersTheLaterHolds) {
  const auto window = [](const std::string& members) {
    return ConfigIn(R"({"model_type": "mistral", )" + members + "}").value().widest_window();
  };
  EXPECT_EQ(window(R"("sliding_window": 7, "sliding_window": null)"), 0);
  EXPECT_EQ(window(R"("sliding_window": null, "sliding_window": 7)"), 7);
}

TEST(ConfigDefaults, ANullWindowIsRefusedWhereLayersNeedOne) {
  EXPECT_THAT(ConfigIn(R"({"model_type": "gemma3_text", "sliding_window": null})"),
              StatusIs(absl::StatusCode::kDataLoss, "sliding_window"));
}

// transformers tests the value for truth.
TEST(ConfigDefaults, YarnTakesANullTruncateForFalse) {
  const auto divisors = [](const std::string& more) {
    const std::string start =
        R"({"model_type": "llama", "rope_scaling": {"type": "yarn", "factor": 4)";
    return ConfigIn(start + more + "}}").value().layers.front().rope.divisors;
  };
  EXPECT_EQ(divisors(R"(, "truncate": null)"), divisors(R"(, "truncate": false)"));
  EXPECT_NE(divisors(R"(, "truncate": null)"), divisors(""));
}

}  // namespace
}  // namespace nybble::testing
