pcre2_dep = dependency('libpcre2-8', include_type: 'system')

tokenizer_sources = files(
  'keys.cc',
  'text/byte_pairs.cc',
  'text/merging.cc',
  'text/normalizer.cc',
  'text/pattern_syntax.cc',
  'text/pipeline.cc',
  'text/ranked_merges.cc',
  'text/sentence_piece.cc',
  'text/splitter.cc',
  'text/splitting_rules.cc',
  'text/stop_finder.cc',
  'text/token_list.cc',
  'text/tokenizer.cc',
  'text/tokenizer_files.cc',
  'text/utf8_stream.cc',
  'text/vocabulary.cc',
)

# It links the shared core library, and so can reach only the public API.
models_includes = include_directories('include')
models_deps = [nybble_dep, icu_dep, pcre2_dep]
models_objects = static_library(
  'nybble-models-code',
  tokenizer_sources,
  'architectures/architecture.cc',
  'architectures/gemma3.cc',
  'architectures/gemma4.cc',
  'architectures/gemma4_keys.cc',
  'architectures/gpt_oss.cc',
  'architectures/llama.cc',
  'architectures/mistral3.cc',
  'architectures/phi3.cc',
  'architectures/qwen.cc',
  'blocks/attention.cc',
  'blocks/decoder.cc',
  'blocks/experts.cc',
  'blocks/feed_forward.cc',
  'blocks/flow.cc',
  'blocks/kv_cache.cc',
  'blocks/loader.cc',
  'blocks/model.cc',
  'blocks/tensors.cc',
  'checkpoints/adapter.cc',
  'checkpoints/checkpoint.cc',
  'checkpoints/config_keys.cc',
  'checkpoints/folder.cc',
  'checkpoints/random_models.cc',
  'checkpoints/rope_keys.cc',
  'checkpoints/sources.cc',
  'engine/batcher.cc',
  'engine/cache_size.cc',
  'engine/engine.cc',
  'engine/logit_cap.cc',
  'engine/page_pool.cc',
  'engine/perplexity.cc',
  'engine/reply.cc',
  'engine/runner.cc',
  'engine/sampler.cc',
  'engine/scheduler.cc',
  'language_model.cc',
  'tokens.cc',
  include_directories: [root_include, models_includes],
  dependencies: models_deps,
  gnu_symbol_visibility: 'inlineshidden',
  # Sanitized, it takes far longer to optimise than to run.
  override_options: get_option('b_sanitize') == 'none' ? ['optimization=2'] : ['optimization=0'],
  pic: true,
)
models_lib = shared_library(
  'nybble-models',
  c_models_sources,
  include_directories: [root_include, models_includes, c_api_includes],
  link_whole: models_objects,
  dependencies: models_deps,
  gnu_symbol_visibility: 'inlineshidden',
  override_options: ['optimization=1'],
  version: meson.project_version(),
  install: true,
  install_rpath: '$ORIGIN',
)
models_dep = declare_dependency(
  link_with: models_lib,
  include_directories: models_includes,
  dependencies: nybble_dep,
)
# The same code with its hidden symbols in reach, for the command and unit tests. Never link both.
models_internal_dep = declare_dependency(
  link_with: models_objects,
  include_directories: [root_include, models_includes],
  dependencies: nybble_dep,
)
