#include "models/text/tokenizer_files.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text.h"
#include "models/text/token_list.h"

namespace nybble::models {
namespace {

namespace fs = std::filesystem;

// A broken link counts, so that it is reported.
bool IsPresent(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

absl::StatusOr<std::string> ReadTemplate(const fs::path& path) {
  constexpr std::uintmax_t kMostBytes = 16 << 20;
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error) return NotFound("%s: %s", Printable(path.native()), error.message());
  if (size > kMostBytes) return DataLoss("%s passes the limit of 16 MiB", Printable(path.native()));
  std::string text(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) {
    return Unavailable("cannot read %s", Printable(path.native()));
  }
  if (text.find('\0') != std::string::npos) {
    return DataLoss("%s is not UTF-8 text; save it as that", Printable(path.native()));
  }
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

class FolderReader {
 public:
  explicit FolderReader(fs::path folder) : folder_(std::move(folder)) {}

  absl::StatusOr<TokenizerFiles> Read() && {
    if (!IsPresent(folder_ / "tokenizer.json")) {
      return NotFound("the folder has no tokenizer.json; transformers' save_pretrained writes one");
    }
    // Where two files name a token, the later one holds.
    using Step = void (FolderReader::*)(Keys&);
    const std::pair<const char*, Step> steps[] = {
        {"tokenizer.json", &FolderReader::ReadModel},
        {"config.json", &FolderReader::ReadIds},
        {"generation_config.json", &FolderReader::ReadIds},
        {"special_tokens_map.json", &FolderReader::ReadSpellings},
        {"chat_template.json", &FolderReader::ReadListedTemplates},
        {"tokenizer_config.json", &FolderReader::ReadSettings}};
    for (const auto& [name, step] : steps) {
      if (!IsPresent(folder_ / name)) continue;
      NYBBLE_ASSIGN_OR_RETURN(const Metadata json, ReadJsonMetadata((folder_ / name).native()));
      Keys keys(json, "");
      (this->*step)(keys);
      NYBBLE_RETURN_IF_ERROR(WithContext(name, keys.status()));
    }
    NYBBLE_RETURN_IF_ERROR(ReadTemplateFiles());
    for (const auto& [role, token] : added_ends_) Name(role, token);
    for (const std::string role : {"bos", "eos"}) {
      entries_["tokenizer.ggml.add_" + role + "_token"] = {added_ends_.contains(role)};
    }
    std::move(tokens_).MoveTo(entries_);
    return TokenizerFiles{Metadata(std::move(entries_)), std::move(pipeline_)};
  }

 private:
  void Name(const std::string& role, std::int64_t token) {
    entries_["tokenizer.ggml." + role + "_token_id"] = {token};
  }

  void ReadModel(Keys& json) {
    pipeline_ = ReadPipeline(json);
    tokens_.ReadModel(json.Within("model"), pipeline_);
    for (Keys& added : json.Objects("added_tokens")) {
      tokens_.ReadAdded(added, added.Size("id", {}, 0), pipeline_);
    }
    if (const auto unknown = tokens_.MarkUnknown(json.Text("model.unk_token", ""))) {
      Name("unknown", *unknown);
    }
    for (Keys& step : StepsOf(json.Within("post_processor"), "processors")) ReadAddedEnds(step);
  }

  void ReadAddedEnds(Keys& step) {
    const std::string type = step.Text("type");
    if (type == "ByteLevel") return;  // It changes only the tokens' offsets.
    bool is_built = type == "TemplateProcessing";
    int texts = 0;
    for (Keys& item : step.Objects("single")) {
      if (item.Has("Sequence.id")) {
        ++texts;
        continue;
      }
      Keys special = step.Within("special_tokens").Within(item.Text("SpecialToken.id"));
      const Token token = special.Sizes("ids", 1, {}, 0).front();
      is_built = is_built && added_ends_.emplace(texts == 0 ? "bos" : "eos", token).second;
    }
    if (is_built && texts == 1) return;
    step.Fail(Unimplemented("its post_processor %s does more than add BOS and EOS", Quoted(type)));
  }

  void ReadIds(Keys& json) {
    json.Refuse("suppress_tokens");
    for (Keys keys : {json.Within("text_config"), json}) {
      for (const std::string role : {"bos", "eos"}) {
        std::vector<double> ids = keys.Numbers(role + "_token_id");
        // Such a token cannot be spelled, and a default of the configuration's class may name one.
        std::erase_if(ids, [&](double id) { return id < 0 || id >= tokens_.size(); });
        if (ids.empty()) continue;
        Name(role, static_cast<Token>(ids.front()));
        if (role == "eos") pipeline_.ends.assign(ids.begin(), ids.end());
      }
    }
  }

  void ReadSpellings(Keys& json) {
    for (const std::string role : {"bos", "eos"}) {
      const std::string name = role + "_token";
      const std::string spelling = json.Text(json.Has(name) ? name : name + ".content", "");
      if (const std::optional<Token> token = tokens_.Find(spelling)) Name(role, *token);
    }
  }

  void ReadSettings(Keys& json) {
    // Some tokens are listed only here.
    const Keys listed = json.Within("added_tokens_decoder");
    for (const std::string& name : listed.Names()) {
      const std::optional<int> id = LeadingNumber(name);
      if (!id || !name.ends_with(".content") || tokens_.IsTaken(*id)) continue;
      Keys added = listed.Within(name.substr(0, name.find('.')));
      tokens_.ReadAdded(added, *id, pipeline_);
    }
    ReadSpellings(json);
    ReadListedTemplates(json);
  }

  void SetTemplate(const std::string& name, std::string text) {
    entries_["tokenizer.chat_template" + (name == "default" ? "" : "." + name)] = {std::move(text)};
  }

  void ReadListedTemplates(Keys& json) {
    std::vector<Keys> named = json.Objects("chat_template");
    for (Keys& each : named) SetTemplate(each.Text("name"), each.Text("template"));
    if (named.empty() && json.Has("chat_template")) {
      SetTemplate("default", json.Text("chat_template"));
    }
  }

  absl::Status ReadTemplateFiles() {
    std::map<std::string, fs::path> files;
    std::error_code error;
    for (fs::directory_iterator entry(folder_ / "additional_chat_templates", error);
         !error && entry != fs::directory_iterator(); entry.increment(error)) {
      const std::string name = entry->path().stem();
      if (entry->path().extension() == ".jinja" && !name.starts_with('.')) files[name] = *entry;
    }
    if (const fs::path usual = folder_ / "chat_template.jinja"; IsPresent(usual)) {
      files["default"] = usual;
    }
    for (const auto& [name, path] : files) {
      NYBBLE_ASSIGN_OR_RETURN(std::string text, ReadTemplate(path));
      SetTemplate(name, std::move(text));
    }
    return absl::OkStatus();
  }

  fs::path folder_;
  Metadata::Entries entries_;
  Pipeline pipeline_;
  TokenList tokens_;
  std::map<std::string, Token> added_ends_;  // "bos" and "eos", if every text gets them.
};

}  // namespace

absl::StatusOr<TokenizerFiles> TokenizerFiles::Read(const std::string& folder) {
  return FolderReader(folder).Read();
}

}  // namespace nybble::models
