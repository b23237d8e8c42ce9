# The conformance library is part of the test kit.
if with_tests.disabled()
  subdir('conformance')
  subdir_done()
endif

# A test links `test_dep` and one of nybble_dep and nybble_internal_dep:
#
#   test('name', executable('name_test', 'name_test.cc', dependencies: [test_dep, nybble_dep],
#                           kwargs: test_build), suite: 'folder', kwargs: test_run)
test_dep = declare_dependency(
  include_directories: root_include,
  dependencies: [
    dependency('gmock_main', include_type: 'system'),
    gmock_dep,
    gtest_dep,
    reference_dep,
  ],
)
# Tests take far longer to compile than to run.
test_build = {'override_options': ['optimization=0']}
test_run = {'protocol': 'gtest', 'timeout': 300}

subdir('reference')
subdir('backend')
subdir('backends/registry')
subdir('backends/gpu')
subdir('backends/cuda')
subdir('backends/hip')
subdir('conformance')
subdir('backends/gpu/emulator')
subdir('backends/cpu')
subdir('tools/bench')
subdir('backends/mock')
subdir('formats')
subdir('sharding')
subdir('models')
subdir('tools/cli')
subdir('bindings/c')
subdir('integrations/ggml')
subdir('fuzz')
subdir('compatibility')
