# Static, like GoogleTest. Prelinking makes it one object, so a program gets every test.
conformance_include = include_directories('include')
conformance_lib = static_library(
  'nybble-conformance',
  'arg_max_tests.cc',
  'attention_tests.cc',
  'elementwise_tests.cc',
  'expert_tests.cc',
  'fusion_tests.cc',
  'harness.cc',
  'kernel_tests.cc',
  'layer_tests.cc',
  'model_experts.cc',
  'numerics_tests.cc',
  'operation_tests.cc',
  'paged_attention_tests.cc',
  'paged_call.cc',
  'product.cc',
  'product_tests.cc',
  'property_tests.cc',
  'random_rows.cc',
  'range_tests.cc',
  'recurrent_tests.cc',
  'rope_tests.cc',
  'routing_tests.cc',
  'sample_tests.cc',
  'sequence_tests.cc',
  'sequences.cc',
  'stream_tests.cc',
  'tensor.cc',
  'test_formats.cc',
  'weights_tests.cc',
  include_directories: [root_include, public_includes, conformance_include],
  dependencies: [abseil_deps, gmock_dep, gtest_dep],
  link_whole: reference_lib,
  override_options: ['optimization=1'],
  prelink: true,
  kwargs: test_kit_build,
)
conformance_dep = declare_dependency(
  link_with: conformance_lib,
  include_directories: conformance_include,
  dependencies: [nybble_dep, gmock_dep, gtest_dep],
)
if with_tests.disabled()
  subdir_done()
endif

conformance_test = executable(
  'conformance_test',
  'main.cc',
  dependencies: conformance_dep,
  kwargs: test_build,
)
soak_test = executable(
  'soak_test',
  'soak_test.cc',
  objects: conformance_test.extract_objects('main.cc'),
  include_directories: root_include,
  dependencies: conformance_dep,
  kwargs: test_build,
)
# Experts, norms, activations, attention and the layers made of them are also the suite `ops`.
ops_groups = '*/Experts.*:*/Fusions.*:*/MultiLinear.*:*/Route.*:*/SortByExpert.*:*/Combine.*'
ops_groups += ':*/RmsNorm.*:*/GatedActivation.*:*/ClampedGate.*:*/Add.*:*/Layers.*'
ops_groups += ':*/Rope.*:*/Attention.*:*/PagedAttention.*:*/ArgMax.*:*/Sample.*'
ops_groups += ':*/CausalConvolution.*:*/GatedDeltaRule.*:*/SigmoidGate.*:*/Sequences.*'
foreach backend : ['cpu', 'mock', 'cuda', 'hip']
  test(
    'conformance-' + backend,
    conformance_test,
    args: ['--backend', backend, '--except', ops_groups],
    depends: plugins,
    suite: ['conformance', backend],
    kwargs: test_run,
  )
  test(
    'conformance-ops-' + backend,
    conformance_test,
    args: ['--backend', backend, '--gtest_filter=' + ops_groups + ':*/Backend.*'],
    depends: plugins,
    suite: ['conformance', 'ops', backend],
    kwargs: test_run,
  )
  test(
    'soak-' + backend,
    soak_test,
    args: ['--backend', backend, '--gtest_filter=*/Soak.*:*/Backend.*'],
    depends: plugins,
    suite: ['soak', backend],
    is_parallel: false,
    kwargs: test_run,
  )
endforeach
test(
  'model-sizes-cpu',
  conformance_test,
  args: ['--backend', 'cpu', '--large', '--gtest_filter=*.ModelSizes'],
  suite: 'ops',
  kwargs: test_run,
)

# A program of its own, so that the one above starts where ggml's libraries are missing.
if ggml_dep.found()
  test(
    'ggml-experts',
    executable(
      'ggml_experts_test',
      'ggml_experts_test.cc',
      objects: conformance_test.extract_objects('main.cc'),
      include_directories: root_include,
      dependencies: [conformance_dep, ggml_dep],
      kwargs: test_build,
    ),
    args: '--gtest_filter=*/Ggml.*:*/Backend.*',
    depends: plugins,
    suite: 'ops',
    kwargs: test_run,
  )
endif
