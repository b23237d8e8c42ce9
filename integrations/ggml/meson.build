# All that needs no header of ggml's. It is tested in every build.
ggml_integration = static_library(
  'nybble-ggml-integration',
  'mapped_pages.cc',
  'products.cc',
  'stored_tensor.cc',
  'tensor.cc',
  include_directories: root_include,
  dependencies: nybble_dep,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
  build_by_default: false,
)
ggml_integration_dep = declare_dependency(link_with: ggml_integration, dependencies: nybble_dep)

llama_cpp = get_option('llama_cpp')
if llama_cpp == ''
  subdir_done()
endif

fs = import('fs')
ggml_tree = meson.project_source_root() / fs.expanduser(llama_cpp) / 'ggml'
if not fs.is_file(ggml_tree / 'src/ggml-backend-impl.h')
  error(f'llama_cpp must name a llama.cpp source tree, but there is no @ggml_tree@/src/ggml-backend-impl.h')
endif

ggml_version = []
foreach line : fs.read(ggml_tree / 'CMakeLists.txt').splitlines()
  foreach part : ['MAJOR', 'MINOR', 'PATCH']
    if line.startswith(f'set(GGML_VERSION_@part@ ')
      ggml_version += line.split()[1].strip(')')
    endif
  endforeach
endforeach

ggml_headers_dep = declare_dependency(
  compile_args: ['-isystem', ggml_tree / 'include', '-isystem', ggml_tree / 'src'],
)
# ggml's functions are left for the program that loads it to supply.
ggml_plugin = shared_module(
  'ggml-nybble',
  'plugin/buffers.cc',
  'plugin/device.cc',
  'plugin/graph_runner.cc',
  'plugin/host_checks.cc',
  'plugin/support.cc',
  vcs_tag(
    command: ['sh', '-c', 'git -C "$0" rev-parse HEAD 2>/dev/null || echo unknown', ggml_tree],
    input: 'plugin/commit.cc.in',
    output: 'commit.cc',
  ),
  cpp_args: [
    '-DNYBBLE_GGML_VERSION="@0@"'.format('.'.join(ggml_version)),
    '-Wno-missing-field-initializers',  # Most of ggml's hooks are optional.
  ],
  include_directories: root_include,
  dependencies: [ggml_integration_dep, ggml_headers_dep, dependency('openmp')],
  gnu_symbol_visibility: 'inlineshidden',
  install: true,
  install_rpath: '$ORIGIN',
)
