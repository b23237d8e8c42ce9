// Language models and engines. Options and requests arrive as the package's dataclasses.

#include <nanobind/stl/map.h>
#include <sys/eventfd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "bindings/python/native/support.h"
#include "nybble/models.h"

namespace nybble::python {
namespace {

template <typename T>
void Read(nb::handle object, const char* name, T& target) {
  if (!nb::try_cast(object.attr(name), target)) {
    throw nb::type_error((std::string(name) + " has the wrong type, or is out of range").c_str());
  }
}

// The caller keeps `function` alive. It returns the words, or None if it fails.
MaskFunction MaskOf(nb::handle function) {
  return [function](std::span<const Token> generated, std::span<std::uint32_t> allowed) {
    const nb::gil_scoped_acquire acquired;
    const nb::object words = nb::steal(PyObject_CallFunction(
        function.ptr(), "Nn",
        PyBytes_FromStringAndSize(reinterpret_cast<const char*>(generated.data()),
                                  std::ssize(std::as_bytes(generated))),
        std::ssize(allowed)));
    nb::bytes bytes;
    if (!words.is_valid() || !nb::try_cast(words, bytes) || bytes.size() != allowed.size_bytes()) {
      PyErr_Clear();
      return absl::UnknownError("the mask function failed");
    }
    std::memcpy(allowed.data(), bytes.data(), bytes.size());
    return absl::OkStatus();
  };
}

Sampling SamplingOf(nb::handle request) {
  Sampling sampling;
  Read(request, "temperature", sampling.temperature);
  Read(request, "top_k", sampling.top_k);
  Read(request, "top_p", sampling.top_p);
  Read(request, "min_p", sampling.min_p);
  Read(request, "seed", sampling.seed);
  Read(request, "repeat_penalty", sampling.repeat_penalty);
  Read(request, "frequency_penalty", sampling.frequency_penalty);
  Read(request, "presence_penalty", sampling.presence_penalty);
  Read(request, "bias", sampling.bias);
  return sampling;
}

RequestId Submit(Engine& engine, nb::handle given, nb::handle mask) {
  Request request = {.sampling = SamplingOf(given)};
  Read(given, "prompt", request.prompt);
  if (!given.attr("most_tokens").is_none()) Read(given, "most_tokens", request.most_tokens);
  std::vector<nb::str> stop;
  Read(given, "stop", stop);
  for (const nb::str& text : stop) request.stop.push_back(FromPython(text));
  Read(given, "stop_at_end", request.stop_at_end);
  Read(given, "forced", request.forced);
  Read(given, "log_probabilities", request.log_probabilities);
  Read(given, "likeliest", request.likeliest);
  Read(given, "logits", request.logits);
  Read(given, "predict_from", request.predict_from);
  Read(given, "spelled", request.spelled);
  if (!mask.is_none()) request.mask = MaskOf(mask);
  return Check(engine.Submit(std::move(request)));
}

nb::tuple TupleOf(const Prediction& prediction) {
  nb::list likeliest;
  for (const ScoredToken& scored : prediction.likeliest) {
    likeliest.append(nb::make_tuple(scored.token, scored.log_probability));
  }
  return nb::make_tuple(
      prediction.position, prediction.actual.token, prediction.actual.log_probability, likeliest,
      nb::bytes(prediction.logits.data(), prediction.logits.size() * sizeof(float)));
}

nb::tuple TupleOf(const Output& output) {
  nb::list predictions;
  for (const Prediction& prediction : output.predictions) predictions.append(TupleOf(prediction));
  return nb::make_tuple(output.id, output.tokens, ToPython(output.text), predictions,
                        output.read_tokens, output.reused_tokens, static_cast<int>(output.finish),
                        output.status.ok() ? nb::none() : ExceptionFor(output.status),
                        nb::make_tuple(output.drafted_tokens, output.accepted_tokens));
}

nb::list Step(Engine& engine) {
  std::vector<Output> outputs;
  {
    const nb::gil_scoped_release released;
    outputs = Check(engine.Step());
  }
  nb::list tuples;
  for (const Output& output : outputs) tuples.append(TupleOf(output));
  return tuples;
}

// Carries outputs from a thread that steps to an event loop. That thread needs no GIL between
// steps, so a busy loop never keeps the device waiting: it finds each request's outputs joined.
class Mailbox {
 public:
  // Steps until the engine is idle. `doorbell` is an eventfd, which it writes when there is mail.
  void Fill(Engine& engine, int doorbell) {
    while (!engine.IsIdle()) {
      std::vector<Output> stepped = Check(engine.Step());
      const std::lock_guard lock(mutex_);
      if (outputs_.empty()) eventfd_write(doorbell, 1);
      for (Output& output : stepped) {
        Output& joined = outputs_[output.id];
        joined.Append(std::move(output));
      }
    }
  }

  nb::list Take() {
    std::unique_lock lock(mutex_);
    const std::map<RequestId, Output> outputs = std::exchange(outputs_, {});
    lock.unlock();
    nb::list tuples;
    for (const auto& [id, output] : outputs) tuples.append(TupleOf(output));
    return tuples;
  }

 private:
  std::mutex mutex_;
  std::map<RequestId, Output> outputs_;
};

// With `exactly_up_to` it adds no token, and gives at most that many.
std::vector<Token> Tokenize(const LanguageModel& model,
                            const std::vector<std::tuple<nb::str, bool>>& given,
                            std::optional<std::size_t> exactly_up_to) {
  std::vector<TextPiece> pieces;
  pieces.reserve(given.size());
  for (const auto& [text, is_template] : given) pieces.push_back({FromPython(text), is_template});
  const nb::gil_scoped_release released;
  return Check(exactly_up_to ? model.TokenizeExactly(pieces, *exactly_up_to)
                             : model.Tokenize(pieces));
}

nb::tuple DescribeToken(const LanguageModel& model, Token token) {
  const TokenInfo info = Check(model.Describe(token));
  return nb::make_tuple(ToPython(info.spelling), nb::bytes(info.bytes.data(), info.bytes.size()),
                        info.is_special, info.is_end);
}

// What the files do not suggest is negative.
nb::tuple SuggestSampling(const LanguageModel& model) {
  const Sampling suggested = Check(model.SuggestSampling(
      {.temperature = -1, .top_k = -1, .top_p = -1, .min_p = -1, .repeat_penalty = -1}));
  return nb::make_tuple(suggested.temperature, suggested.top_k, suggested.top_p, suggested.min_p,
                        suggested.repeat_penalty);
}

LanguageModel LoadLanguageModel(ComputeBackend& backend, const nb::bytes& path,
                                const std::string& splitting_rule, const nb::bytes& lora,
                                std::int64_t gpu_memory, std::int64_t context,
                                const LanguageModel* draft_model, int host_threads) {
  const std::string_view name(path.c_str(), path.size());
  const LanguageModelOptions options = {.splitting_rule = splitting_rule,
                                        .lora = {lora.c_str(), lora.size()},
                                        .gpu_memory = gpu_memory,
                                        .context = context,
                                        .draft_model = draft_model,
                                        .host_threads = host_threads};
  const nb::gil_scoped_release released;
  return Check(LanguageModel::Load(backend, name, options));
}

Engine CreateEngine(const LanguageModel& model, std::int64_t context, std::int64_t sequences,
                    std::int64_t batch, std::int64_t cache_tokens, std::uint8_t cache_type,
                    bool reuse_prefixes, bool batch_invariant, std::uint8_t activations,
                    std::uint8_t precision, std::int64_t draft_tokens,
                    const LanguageModel* draft_model) {
  return Check(Engine::Create(
      model, {.context = context,
              .sequences = sequences,
              .batch = batch,
              .cache_tokens = cache_tokens,
              .cache_type = static_cast<DType>(cache_type),
              .reuse_prefixes = reuse_prefixes,
              .batch_invariant = batch_invariant,
              .activations = static_cast<DType>(activations),
              .precision = static_cast<Precision>(precision),
              .draft_tokens = draft_tokens,
              .draft_model = draft_model != nullptr ? std::optional(*draft_model) : std::nullopt}));
}

}  // namespace

void DefineEngines(nb::module_& module) {
  nb::class_<LanguageModel>(module, "LanguageModel")
      .def("vocabulary_size", &LanguageModel::vocabulary_size)
      .def("trained_context", &LanguageModel::trained_context)
      .def("host_bytes", [](const LanguageModel& model) { return model.placement().host_bytes; })
      .def("suggest_sampling", SuggestSampling)
      .def("bos", &LanguageModel::bos)
      .def("eos", &LanguageModel::eos)
      .def("describe", DescribeToken)
      .def("chat_template",
           [](const LanguageModel& model, const std::string& name) {
             return ToPython(model.chat_template(name));
           })
      .def("tokenize", Tokenize, nb::arg(), nb::arg().none())
      .def("detokenize", [](const LanguageModel& model, const std::vector<Token>& tokens) {
        return ToPython(Check(model.Detokenize(tokens)));
      });
  module.def("load_language_model", LoadLanguageModel, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg().none(), nb::arg());

  nb::class_<Engine>(module, "Engine")
      .def("context", [](const Engine& engine) { return engine.options().context; })
      .def("cache_tokens", [](const Engine& engine) { return engine.options().cache_tokens; })
      .def("usage",
           [](const Engine& engine) {
             const EngineUsage usage = engine.Usage();
             return std::tuple(usage.waiting, usage.running, usage.held_tokens, usage.preemptions,
                               usage.drafted_tokens, usage.accepted_tokens);
           })
      .def("submit", Submit, nb::arg(), nb::arg().none())
      .def("cancel", &Engine::Cancel)
      .def("step", Step);
  module.def("create_engine", CreateEngine, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             WithoutGil());

  nb::class_<Mailbox>(module, "Mailbox")
      .def(nb::init<>())
      .def("fill", &Mailbox::Fill, WithoutGil())
      .def("take", &Mailbox::Take);
}

}  // namespace nybble::python
