test_models_dep = declare_dependency(
  link_with: static_library(
    'test-models',
    'test_models.cc',
    dependencies: [nybble_dep, test_files_dep],
    kwargs: test_build,
  ),
  dependencies: test_files_dep,
)

reciting_model = custom_target(
  output: 'reciting.gguf',
  build_by_default: true,
  command: [
    executable(
      'write_reciting_model',
      'write_reciting_model.cc',
      dependencies: [test_models_dep, nybble_dep],
      kwargs: test_build,
    ),
    '@OUTPUT@',
  ],
)

models_test = executable(
  'models_test',
  'architectures_test.cc',
  'config_defaults_test.cc',
  'engine_test.cc',
  'folder_test.cc',
  'loading_test.cc',
  'logit_cap_test.cc',
  'placement_test.cc',
  'ranks_test.cc',
  'request_test.cc',
  'results_test.cc',
  'scheduler_test.cc',
  'speculation_test.cc',
  'states_test.cc',
  'storm_test.cc',
  'splitter_test.cc',
  'tokenizer_families_test.cc',
  'tokenizer_json_test.cc',
  'tokenizer_test.cc',
  'windows_test.cc',
  dependencies: [test_dep, models_internal_dep, test_models_dep],
  kwargs: test_build,
)
test(
  'models',
  models_test,
  env: fixtures_env,
  depends: plugins,
  suite: ['models', 'cpu', 'mock', 'cuda', 'hip'],
  kwargs: test_run,
)

# Without fibers, the emulator's folder reports the skip.
foreach chip : fibers_dep.found() ? ['cdna3', 'rdna3'] : []
  test(
    'models-emulated-' + chip,
    models_test,
    args: '--gtest_filter=Architectures.GiveTheLogits*/hip',
    env: fixtures_env + {
      'NYBBLE_BACKEND_PATH': meson.project_build_root() / 'tests/backends/gpu/emulator',
      'NYBBLE_EMULATED_CHIP': chip,
      'NYBBLE_REQUIRE': 'hip',
    },
    depends: stand_in_plugin,
    suite: ['models', 'gpu'],
    kwargs: test_run,
  )
endforeach

# Without MPI, tests/sharding reports the skip.
if nybble_mpi_dep.found() and mpirun.found()
  test(
    'example-generate_on_ranks',
    find_program('python3'),
    args: [
      files('mpi_example_test.py'),
      mpirun.full_path(),
      executable(
        'generate_on_ranks',
        '../../docs/examples/generate_on_ranks.cc',
        dependencies: [models_dep, nybble_mpi_dep],
        kwargs: test_build,
      ),
    ],
    env: mpi_env,
    suite: ['sharding', 'docs'],
    timeout: 300,
  )
endif
