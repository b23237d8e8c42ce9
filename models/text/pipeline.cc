#include "models/text/pipeline.h"

#include <string>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "models/text/splitting_rules.h"

namespace nybble::models {
namespace {

constexpr std::string_view kMetaspace = "\u2581";

void RefuseStep(Keys& step) {
  step.Fail(Unimplemented("Nybble does not apply its %s %s with these settings, or in this place",
                          step.WholeKey("type"), Quoted(step.Text("type"))));
}

class PipelineReader {
 public:
  // Returns false for a step that is not built.
  bool AddNormalizer(Keys& step) {
    const std::string type = step.Text("type");
    NormalizerSteps& steps = pipeline_.normalizer;
    if (type == "NFC") return steps.composes = true;
    if (type == "Prepend" && step.Text("prepend") == kMetaspace && !steps.adds_first_space) {
      return steps.adds_first_space = steps.adds_later_spaces = true;
    }
    return replaces_spaces_ = type == "Replace" && step.Text("pattern.String", "") == " " &&
                              step.Text("content") == kMetaspace;
  }

  bool AddPreTokenizer(Keys& step) {
    const std::string type = step.Text("type");
    if (pipeline_.is_byte_level) return false;  // It would cut the bytes' spellings.
    if (type == "Metaspace") return AddMetaspace(step);
    if (type == "Split") return AddSplit(step);
    if (type == "Digits") {
      pipeline_.patterns.push_back(
          {step.Flag("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)"});
      return true;
    }
    if (type != "ByteLevel" || step.Flag("add_prefix_space", true)) return false;
    if (step.Flag("use_regex", true)) pipeline_.patterns.push_back({Gpt2Pattern()});
    return pipeline_.is_byte_level = true;
  }

  Pipeline Finish(Keys& json) {
    Keys model = json.Within("model");
    if (const std::string type = model.Text("type", "BPE"); type != "BPE") {
      json.Fail(Unimplemented("the tokenizer %s is not BPE", Quoted(type)));
    }
    for (const char* name : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      model.Refuse(name);
    }
    pipeline_.takes_whole_pieces = model.Flag("ignore_merges", false);
    const bool is_built = pipeline_.is_byte_level
                              ? !replaces_spaces_ && !pipeline_.normalizer.adds_first_space
                              : replaces_spaces_ && pipeline_.patterns.empty() &&
                                    !pipeline_.takes_whole_pieces &&
                                    model.Flag("byte_fallback", false);
    if (!is_built) {
      json.Fail(Unimplemented(
          "the tokenizer is neither byte-level BPE nor SentencePiece's BPE with byte fallback"));
    }
    return std::move(pipeline_);
  }

 private:
  bool AddMetaspace(Keys& step) {
    NormalizerSteps& steps = pipeline_.normalizer;
    const std::string scheme = step.Text("prepend_scheme", "always");
    if (step.Text("replacement") != kMetaspace || step.Flag("split", true)) return false;
    replaces_spaces_ = true;
    // After a Prepend, every stretch has its space already.
    if (scheme == "never" || steps.adds_later_spaces) return true;
    steps.adds_first_space = steps.spares_spaced_text = true;
    steps.adds_later_spaces = scheme == "always";
    return scheme == "always" || scheme == "first";
  }

  bool AddSplit(Keys& step) {
    const std::string behavior = step.Text("behavior");
    const bool inverts = step.Flag("invert", false);
    // Gemma cuts at spaces, when none is left.
    if (!step.Has("pattern.Regex")) {
      return replaces_spaces_ && step.Text("pattern.String") == " " && !inverts;
    }
    const bool drops_rest = behavior == "Removed" && inverts;
    pipeline_.patterns.push_back({step.Text("pattern.Regex"), drops_rest});
    return drops_rest || behavior == "Isolated";
  }

  Pipeline pipeline_;
  bool replaces_spaces_ = false;
};

}  // namespace

std::vector<Keys> StepsOf(Keys step, const char* list) {
  if (!step.HasAny()) return {};
  if (step.Text("type") != "Sequence") return {step};
  std::vector<Keys> steps;
  for (const Keys& inner : step.Objects(list)) {
    const std::vector<Keys> more = StepsOf(inner, list);
    steps.insert(steps.end(), more.begin(), more.end());
  }
  return steps;
}

Pipeline ReadPipeline(Keys& json) {
  PipelineReader reader;
  for (Keys& step : StepsOf(json.Within("normalizer"), "normalizers")) {
    if (!reader.AddNormalizer(step)) RefuseStep(step);
  }
  for (Keys& step : StepsOf(json.Within("pre_tokenizer"), "pretokenizers")) {
    if (!reader.AddPreTokenizer(step)) RefuseStep(step);
  }
  return reader.Finish(json);
}

}  // namespace nybble::models
