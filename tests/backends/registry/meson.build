foreign_plugin = shared_module(
  'foreign-plugin',
  'foreign_plugin.cc',
  include_directories: [root_include, public_includes],
  dependencies: abseil_deps,
  kwargs: test_build,
)
stand_in_plugin = shared_module(
  'stand-in-plugin',
  'stand_in_plugin.cc',
  include_directories: root_include,
  dependencies: nybble_dep,
  kwargs: test_build,
)
test(
  'registry',
  executable(
    'registry_test',
    'registry_test.cc',
    cpp_args: [
      '-DNYBBLE_FOREIGN_PLUGIN="@0@"'.format(foreign_plugin.full_path()),
      '-DNYBBLE_STAND_IN_PLUGIN="@0@"'.format(stand_in_plugin.full_path()),
      '-DNYBBLE_HAS_CUDA=@0@'.format(cuda_plugin != {}),
    ],
    dependencies: [test_dep, nybble_dep],
    kwargs: test_build,
  ),
  depends: [foreign_plugin, stand_in_plugin, plugins],
  suite: 'registry',
  kwargs: test_run,
)
