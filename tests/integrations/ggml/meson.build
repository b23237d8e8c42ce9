test(
  'ggml-integration',
  executable(
    'ggml_integration_test',
    'products_test.cc',
    'stored_tensor_test.cc',
    dependencies: [test_dep, ggml_integration_dep],
    kwargs: test_build,
  ),
  suite: 'cpu',
  kwargs: test_run,
)
