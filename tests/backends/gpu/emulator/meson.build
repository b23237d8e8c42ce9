fibers_dep = dependency('boost', modules: 'context', required: false, include_type: 'system')
if not fibers_dep.found()
  test(
    'emulated',
    find_program('sh'),
    args: ['-c', 'echo "skipped: this build has no Boost.Context"; exit 77'],
    suite: 'gpu',
  )
  subdir_done()
endif

emulator_lib = static_library(
  'emulator',
  'amd_products.cc',
  'attention.cc',
  'chips.cc',
  'float_kernels.cc',
  'grid.cc',
  'nvidia_products.cc',
  'recurrent.cc',
  'runtime.cc',
  # Kernels read memory in any type, and fuse only where they say so.
  cpp_args: ['-fno-strict-aliasing', '-ffp-contract=off', '-Wno-unknown-pragmas', '-Wno-sign-compare'],
  dependencies: [gpu_host_dep, fibers_dep],
  gnu_symbol_visibility: 'inlineshidden',
  override_options: ['optimization=1', 'unity=off'],
  pic: true,
)
emulator_dep = declare_dependency(link_with: emulator_lib, dependencies: gpu_host_dep)

emulated_gpu_test = executable(
  'emulated_gpu_test',
  'first_use_test.cc',
  'fusion_test.cc',
  'main.cc',
  objects: soak_test.extract_objects('soak_test.cc'),
  dependencies: [conformance_dep, emulator_dep],
  kwargs: test_build,
)
test('first-use', emulated_gpu_test, args: '--gtest_filter=*FirstUse*', suite: 'gpu', kwargs: test_run)

# The whole suite takes minutes for each chip. These reach every kernel and format.
matrix_tests = '''
  Kernels.Experts/* Properties.* Racecheck.* Numerics.IdentityInFourBits Attention.*
  PagedAttention.*
'''.split()
other_tests = '''
  Dequantize.* Packing.* Graphs.* Soak.* Rope.* ArgMax.* Sample.* RmsNorm.* GatedActivation.* Add.* Gemm.*
  Copy.* Fill.* Route.TiesAndExtremes Route.EveryTypeAndLayout SortByExpert.* Combine.*
  CausalConvolution.* GatedDeltaRule.* SigmoidGate.* ClampedGate.*
'''.split()
foreach chip : ['turing', 'ampere', 'rdna2', 'rdna3', 'rdna4', 'cdna2', 'cdna3']
  # The rest have no policy, so one chip of each width of wave runs them.
  patterns = matrix_tests + (chip.endswith('2') ? other_tests : [])
  test(
    'emulated-' + chip,
    emulated_gpu_test,
    args: '--gtest_filter=@0@/@1@'.format(chip, (':' + chip + '/').join(patterns)),
    suite: 'gpu',
    kwargs: test_run,
  )
endforeach

fused_tests = '''
  ampere/Sequences.Decode* ampere/MultiLinear.* hopper/Sequences.* hopper/Racecheck.Sequences
  hopper/Sample.* hopper/Racecheck.Sample ampere/Invariance.* ampere/Numerics.*OneRow*
  hopper/Attention.* hopper/PagedAttention.* */Launches.OfDecoding ampere/Launches.* hopper/Launches.*
'''.split()
test(
  'emulated-fusion',
  emulated_gpu_test,
  args: '--gtest_filter=' + ':'.join(fused_tests),
  suite: 'gpu',
  kwargs: test_run,
)

stand_in_plugin = shared_module(
  'nybble-hip',
  'stand_in_plugin.cc',
  gpu_plugin_source,
  dependencies: emulator_dep,
  kwargs: test_build,
)
test(
  'faulty-chip',
  find_program('python3'),
  args: [
    files('faulty_chip_test.py'),
    nybble_command,
    stand_in_plugin,
    meson.project_source_root() / 'tests/formats/fixtures/autogptq',
  ],
  suite: 'gpu',
)
