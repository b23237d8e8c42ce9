# tools/fuzz builds these with clang. Any other compiler only describes them, for the linter.
fuzz_args = []
fuzzed_sources = npy_sources
if cpp.has_link_argument('-fsanitize=fuzzer-no-link')
  fuzz_args = ['-fsanitize=fuzzer,address,undefined', '-fno-sanitize-recover=all']
  fuzzed_sources += base_sources + formats_sources + io_sources + tokenizer_sources
endif
fuzz_build = {
  'include_directories': [root_include, public_includes, models_includes],
  'dependencies': [abseil_deps, icu_dep, json_dep, pcre2_dep],
  'cpp_args': fuzz_args,
  'build_by_default': false,
}
fuzzed_code = static_library('fuzzed', fuzzed_sources, kwargs: fuzz_build)

fuzzers = []
foreach name : ['gguf', 'json', 'npy', 'safetensors', 'tokenizer', 'tokenizer_json']
  fuzzers += executable(
    name + '_fuzzer',
    name + '_fuzzer.cc',
    link_with: [fuzzed_code, test_files_lib],
    link_args: fuzz_args,
    kwargs: fuzz_build,
  )
endforeach
alias_target('fuzzers', fuzzers)
