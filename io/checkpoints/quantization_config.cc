#include "io/checkpoints/quantization_config.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "io/json.h"
#include "base/status.h"
#include "base/text.h"

namespace nybble {
namespace {

using Method = QuantizationConfig::Method;
using Spellings = std::initializer_list<std::string_view>;

std::string Normalize(std::string text) {
  absl::StripAsciiWhitespace(&text);
  absl::AsciiStrToLower(&text);
  return text;
}

// So that 4, 4.0 and "4" are alike, and so are true and "True".
std::string AsText(const MetadataValue& value) {
  if (const auto* flag = std::get_if<bool>(&value.value)) return *flag ? "true" : "false";
  if (const auto* integer = std::get_if<std::int64_t>(&value.value))
    return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&value.value)) return absl::StrFormat("%.17g", *real);
  if (const auto* text = std::get_if<std::string>(&value.value)) return Normalize(*text);
  const auto* texts = std::get_if<std::vector<std::string>>(&value.value);
  return texts != nullptr ? Normalize(absl::StrJoin(*texts, " ")) : "[...]";
}

bool IsOneOf(std::string_view text, Spellings spellings) {
  return std::ranges::find(spellings, text) != spellings.end();
}

// The settings of one file, with keys and values in lower case.
struct Settings {
  std::string path;
  std::map<std::string, std::string, std::less<>> values;
};

Settings SelectSettings(const std::string& path, const Metadata::Entries& entries,
                        std::string_view prefix) {
  Settings settings = {path, {}};
  for (const auto& [name, value] : entries) {
    const std::string key = Normalize(name);
    if (!key.starts_with(prefix)) continue;
    std::string text = AsText(value);
    if (!IsOneOf(text, {"", "none", "null"})) settings.values[key.substr(prefix.size())] = text;
  }
  return settings;
}

// From the first file that has one of the spellings; empty if none does.
std::string Find(std::span<const Settings> files, Spellings spellings) {
  for (const Settings& file : files) {
    for (const std::string_view key : spellings) {
      const auto found = file.values.find(key);
      if (found == file.values.end()) continue;
      // Some writers put their own version under the key that others use for the layout.
      if (key != "version" || !absl::ascii_isdigit(found->second.front())) return found->second;
    }
  }
  return "";
}

// The values of the first file that has any, at every level: for all modules, for a group of them,
// or for those that a pattern matches.
absl::StatusOr<std::set<std::int64_t>> FindAll(std::span<const Settings> files,
                                               Spellings spellings) {
  std::set<std::int64_t> numbers;
  for (const Settings& file : files) {
    for (const auto& [key, text] : file.values) {
      const std::string_view last_name = std::string_view(key).substr(key.rfind('.') + 1);
      const bool about_weights = last_name == key || key.starts_with("dynamic.") ||
                                 key.ends_with(".weights." + std::string(last_name));
      if (!about_weights || !IsOneOf(last_name, spellings)) continue;
      double number = 0;
      if (!absl::SimpleAtod(text, &number) || !(std::abs(number) < 0x1p31) ||
          number != std::floor(number)) {
        return DataLoss("%s: %s is %s, not a whole number", Printable(file.path), Quoted(key),
                        Quoted(text));
      }
      numbers.insert(static_cast<std::int64_t>(number));
    }
    if (!numbers.empty()) break;
  }
  return numbers;
}

QuantizationConfig Unread(std::string layout) {
  return {.method = Method::kUnread, .unread_layout = std::move(layout)};
}

QuantizationConfig ChooseMethod(std::span<const Settings> files) {
  std::string method = Find(files, {"quant_method", "method"});
  const std::string layout = Find(files, {"checkpoint_format", "format", "version"});
  if (IsOneOf(Find(files, {"is_marlin_format"}), {"true", "1"})) return Unread("marlin");
  if (const std::string algorithm = Find(files, {"quant_algo"}); !algorithm.empty()) {
    const bool plain = algorithm.starts_with("w4a16") || algorithm.starts_with("w8a16");
    if (!plain) return Unread(absl::AsciiStrToUpper(algorithm));
    return {.method = Method::kWeightOnly, .bit_widths = {algorithm[1] - '0'}};
  }
  if (method.empty() && layout.starts_with("gptq")) method = "gptq";
  if (method.empty() && layout.starts_with("gem")) method = "awq";
  const auto unless_other = [&](Method known, Spellings layouts) {
    if (layout.empty() || IsOneOf(layout, layouts)) return QuantizationConfig{.method = known};
    return Unread(method.empty() ? layout : method + " " + layout);
  };
  if (IsOneOf(method, {"compressed-tensors", "compressed_tensors"})) {
    return unless_other(Method::kCompressedTensors,
                        {"pack-quantized", "pack_quantized", "mixed-precision", "dense"});
  }
  if (method == "awq") return unless_other(Method::kAwq, {"gemm"});
  if (!method.empty() && method != "gptq") return Unread(method);
  QuantizationConfig config = method.empty() ? unless_other(Method::kUnstated, {"pack-quantized"})
                                             : unless_other(Method::kGptq, {"gptq", "gptq_v2"});
  if (!method.empty() || !Find(files, {"bits", "w_bit", "wbits"}).empty()) {
    const bool borrows = Find(files, {"meta.quantizer"}).find("gptqmodel") != std::string::npos;
    config.gptq_zeros = borrows ? GptqZeros::kV1GptqModel : GptqZeros::kV1;
    if (layout == "gptq_v2") config.gptq_zeros = GptqZeros::kV2;
  }
  return config;
}

}  // namespace

absl::StatusOr<Configuration> ReadConfiguration(const std::string& folder) {
  Configuration configuration;
  std::vector<Settings> files;  // The earlier prevail.
  for (const std::string_view name :
       {"quantize_config.json", "quant_config.json", "config.json", "hf_quant_config.json"}) {
    const std::string path = std::filesystem::path(folder) / name;
    std::error_code ignored;
    if (!std::filesystem::exists(std::filesystem::symlink_status(path, ignored))) continue;
    NYBBLE_ASSIGN_OR_RETURN(Metadata::Entries entries, ReadJsonEntries(path));
    if (name.starts_with("quant")) files.push_back(SelectSettings(path, entries, ""));
    for (const std::string_view prefix :
         {"quantization_config.", "text_config.quantization_config.", "compression_config.",
          "quantization."}) {
      files.push_back(SelectSettings(path, entries, prefix));
    }
    if (name == "config.json") configuration.metadata = std::move(entries);
  }
  QuantizationConfig& config = configuration.quantization = ChooseMethod(files);
  if (config.method == Method::kUnread) return configuration;
  if (config.bit_widths.empty()) {
    NYBBLE_ASSIGN_OR_RETURN(config.bit_widths,
                            FindAll(files, {"bits", "w_bit", "wbits", "num_bits"}));
  }
  NYBBLE_ASSIGN_OR_RETURN(config.group_sizes, FindAll(files, {"group_size", "q_group_size"}));
  return configuration;
}

}  // namespace nybble
