#include <cstdint>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "nybble/model_file.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"

namespace nybble::cli {
namespace {

constexpr std::size_t kLongestListedArray = 128;  // A tokenizer's are far longer.

Json ToJson(const MetadataValue& value) {
  const auto convert = []<typename T>(const T& held) -> Json {
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
      return held;
    } else {
      if (held.size() > kLongestListedArray) return {{"length", held.size()}};
      Json array = Json::array();
      for (const auto& element : held) array.push_back(ToJson({element}));
      return array;
    }
  };
  return std::visit(convert, value.value);
}

std::string Summarize(const MetadataValue& value) {
  const auto convert = []<typename T>(const T& held) -> std::string {
    if constexpr (std::is_same_v<T, bool>) {
      return held ? "true" : "false";
    } else if constexpr (std::is_same_v<T, double>) {
      return absl::StrFormat("%g", held);
    } else if constexpr (std::is_arithmetic_v<T>) {
      return std::to_string(held);
    } else if constexpr (std::is_same_v<T, std::string>) {
      return Printable(held, 60);
    } else {
      return absl::StrFormat("[%d values]", held.size());
    }
  };
  return std::visit(convert, value.value);
}

void PrintAsJson(const ModelFile& model) {
  Json tensors = Json::array();
  std::int64_t bytes = 0;
  for (const TensorInfo& tensor : model.tensors()) {
    const absl::StatusOr<WeightsSource> source = model.Source(tensor.name);
    Json entry = {{"name", tensor.name},
                  {"format", tensor.type},
                  {"shape", tensor.shape},
                  {"bytes", tensor.bytes},
                  {"supported", source.ok()}};
    if (!source.ok()) {
      entry["reason"] = MessageOf(source.status());
    } else if (source->info().grouping.size != 0) {
      entry["group_size"] = source->info().grouping.size;
      entry["act_order"] = source->info().reordered_columns != 0;
    }
    tensors.push_back(std::move(entry));
    bytes += tensor.bytes;
  }
  // Keys are unique already, and inserting would compare each with all before it.
  Json::object_t metadata;
  metadata.reserve(model.metadata().entries().size());
  for (const auto& [key, value] : model.metadata().entries()) {
    metadata.emplace_back(key, ToJson(value));
  }
  PrintJson({{"container", model.container()},
             {"files", std::vector(model.files().begin(), model.files().end())},
             {"bytes", bytes},
             {"metadata", std::move(metadata)},
             {"tensors", std::move(tensors)}});
}

std::string NoteOn(const absl::StatusOr<WeightsSource>& source, const TensorInfo& tensor) {
  if (!source.ok()) {
    std::string reason = MessageOf(source.status());
    const std::string context = "tensor " + Quoted(tensor.name) + ": ";
    return "unsupported: " + reason.substr(reason.starts_with(context) ? context.size() : 0);
  }
  const WeightsInfo& info = source->info();
  if (info.grouping.size == 0) return "";
  return absl::StrFormat("groups of %d%s", info.grouping.size,
                         info.reordered_columns != 0 ? ", act-order" : "");
}

void PrintAsTables(const ModelFile& model) {
  std::vector<std::vector<std::string>> rows;
  for (const auto& [key, value] : model.metadata().entries())
    rows.push_back({key, Summarize(value)});
  PrintTable("ll", rows);
  if (!rows.empty()) PrintLine();

  struct Total {
    std::int64_t tensors = 0;
    std::int64_t bytes = 0;
  };
  std::map<std::string, Total> totals;
  std::int64_t bytes = 0;
  std::int64_t unsupported = 0;
  rows = {{"tensor", "format", "shape", "size", ""}};
  for (const TensorInfo& tensor : model.tensors()) {
    const absl::StatusOr<WeightsSource> source = model.Source(tensor.name);
    rows.push_back({tensor.name, tensor.type, absl::StrJoin(tensor.shape, "x"),
                    HumanBytes(tensor.bytes), NoteOn(source, tensor)});
    ++totals[tensor.type].tensors;
    totals[tensor.type].bytes += tensor.bytes;
    bytes += tensor.bytes;
    unsupported += source.ok() ? 0 : 1;
  }
  if (!totals.empty()) {
    PrintTable("llrrl", rows);
    PrintLine();
    rows = {{"format", "tensors", "size"}};
    for (const auto& [type, total] : totals) {
      rows.push_back({type, std::to_string(total.tensors), HumanBytes(total.bytes)});
    }
    PrintTable("lrr", rows);
    PrintLine();
  }
  PrintLine(absl::StrFormat("%s, %s: %s, %s, %d unsupported", model.container(),
                            Counted(std::ssize(model.files()), "file", "files"),
                            Counted(std::ssize(model.tensors()), "tensor", "tensors"),
                            HumanBytes(bytes), unsupported));
}

class Inspect final : public Command {
 public:
  Usage Describe() override {
    return {"inspect",
            "List a model's metadata and tensors, and which of them this build can run",
            {ModelArgument(&path_, /*required=*/true), JsonArgument(&json_)}};
  }

  absl::Status Run() override {
    NYBBLE_ASSIGN_OR_RETURN(const ModelFile model, ModelFile::Open(path_));
    json_ ? PrintAsJson(model) : PrintAsTables(model);
    return absl::OkStatus();
  }

 private:
  std::string path_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeInspectCommand() { return std::make_unique<Inspect>(); }

}  // namespace nybble::cli
