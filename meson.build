project(
  'nybble',
  'cpp',
  version: run_command(
    ['sed', '-n', 's/^#define NYBBLE_VERSION "\\(.*\\)"/\\1/p'],
    files('base/include/nybble/version.h'),
    check: true,
  ).stdout().strip(),
  meson_version: '>=1.7',
  default_options: [
    'cpp_std=c++20',
    'buildtype=release',
    'b_ndebug=if-release',
    'warning_level=2',
    'pkgconfig.relocatable=true',
    # Most of a file's time goes to its headers. tools/lint checks that each compiles alone.
    'unity=on',
    'unity_size=12',
  ],
)

cpp = meson.get_compiler('cpp')
threads_dep = dependency('threads')

# Shared, because statuses and containers cross between the core library and its plug-ins.
abseil_deps = []
foreach name : ['status', 'statusor', 'strings', 'str_format', 'flat_hash_map', 'synchronization']
  abseil_deps += dependency('absl_' + name, static: false, include_type: 'system')
endforeach

# Private headers are included by their path from the root, public ones as <nybble/...>.
root_include = include_directories('.')

# Each folder of the core library adds to these.
public_includes = []
core_sources = []
core_deps = [abseil_deps, threads_dep]
core_parts = []  # Static libraries that need compiler flags of their own.

subdir('base')
subdir('formats')
subdir('io')
subdir('backend')
subdir('backends/cpu')
subdir('backends/mock')
subdir('backends/registry')
subdir('ops')
subdir('bindings/c')

core_objects = static_library(
  'nybble-core',
  core_sources,
  include_directories: [root_include, public_includes],
  dependencies: core_deps,
  link_whole: core_parts,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)
nybble_lib = shared_library(
  'nybble',
  link_whole: core_objects,
  dependencies: core_deps,
  version: meson.project_version(),
  install: true,
)
nybble_dep = declare_dependency(
  link_with: nybble_lib,
  include_directories: public_includes,
  dependencies: [abseil_deps, threads_dep],
)
# The same code with its hidden symbols in reach, for unit tests. Never link both.
nybble_internal_dep = declare_dependency(
  link_with: core_objects,
  include_directories: [root_include, public_includes],
  dependencies: core_deps,
)

# A peer for tests and benchmarks. It is never linked into the library or the command.
ggml_prefix = get_option('ggml_prefix')
if ggml_prefix == ''
  ggml_dep = dependency(
    'ggml',
    modules: ['ggml::ggml', 'ggml::ggml-base'],
    required: get_option('ggml'),
    include_type: 'system',
  )
elif get_option('ggml').allowed()
  ggml_libraries = []
  foreach name : ['ggml', 'ggml-base']
    ggml_libraries += cpp.find_library(name, dirs: [ggml_prefix / 'lib', ggml_prefix / 'lib64'])
  endforeach
  ggml_dep = declare_dependency(
    compile_args: ['-isystem', ggml_prefix / 'include'],
    dependencies: ggml_libraries,
  )
else
  ggml_dep = dependency('', required: false)
endif

plugins = []
subdir('backends/gpu')
cuda_plugin = {}
subdir('backends/cuda')
hip_plugin = {}
subdir('backends/hip')
# Declared here, because the core library looks for plug-ins beside itself.
foreach name, plugin : {'cuda': cuda_plugin, 'hip': hip_plugin}
  if plugin != {}
    plugins += shared_module(
      'nybble-' + name,
      kwargs: plugin,
      link_args: ['-Wl,--no-undefined', '-Wl,--exclude-libs,ALL'],
      gnu_symbol_visibility: 'inlineshidden',
      install: true,
      install_rpath: '$ORIGIN',
      # What these sources hold depends on the vendor's libraries that were found.
      override_options: ['unity=off'],
    )
  endif
endforeach
subdir('backends/mpi')
subdir('models')
subdir('integrations/ggml')
subdir('tools')
if get_option('python')
  subdir('bindings/python')
endif

with_tests = get_option('tests').disable_auto_if(meson.is_subproject())
with_test_kit = get_option('test_kit').enable_if(
  with_tests.enabled(),
  error_message: 'the tests need the test kit',
)
gtest_dep = dependency('gtest', required: with_test_kit, include_type: 'system')
gmock_dep = dependency('gmock', required: with_test_kit, include_type: 'system')
has_test_kit = gtest_dep.found() and gmock_dep.found()
# A parent project compiles only as much of the kit as it links.
test_kit_build = {'install': not meson.is_subproject(), 'build_by_default': not meson.is_subproject()}
if has_test_kit
  subdir('backends/mock/gmock')
  subdir('tests')
  if with_tests.allowed()
    subdir('docs/examples')
  endif
endif

subdir('tools/install')
