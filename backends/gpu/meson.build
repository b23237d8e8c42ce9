# The host layer that every vendor's plug-in links. It needs no GPU toolchain, so it is always built
# and tested.
gpu_host_lib = static_library(
  'nybble-gpu',
  files(
    'attention_operations.cc',
    'blas_call.cc',
    'dispatcher.cc',
    'first_use.cc',
    'float_plan.cc',
    'footprint.cc',
    'fusion.cc',
    'gpu_device.cc',
    'gpu_queue.cc',
    'layer_operations.cc',
    'matrix/cost_model.cc',
    'matrix/few_rows_launch.cc',
    'matrix/few_rows_plan.cc',
    'matrix/in_order_plan.cc',
    'matrix/matrix_products.cc',
    'matrix/plan_cache.cc',
    'matrix/planner.cc',
    'nccl_communicator.cc',
    'packed_matrix.cc',
    'product_steps.cc',
    'recurrent_operations.cc',
    'weight_loader.cc',
  ),
  include_directories: [root_include, public_includes],
  cpp_args: get_option('nccl').disabled() ? ['-DNYBBLE_WITHOUT_NCCL'] : [],
  dependencies: [abseil_deps, dependency('dl')],
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)
gpu_host_dep = declare_dependency(
  link_with: gpu_host_lib,
  include_directories: root_include,
  dependencies: nybble_dep,
)

gpu_plugin_source = files('plugin.cc')
find_chips = find_program('find-chips')
compile_kernels = find_program('compile-kernels')
# Relative paths let a compiler cache serve several checkouts.
kernel_root = import('fs').relative_to(meson.project_source_root(), meson.global_build_root())
kernel_includes = []
foreach folder : ['.', 'base/include', 'formats/include', 'backend/include']
  kernel_includes += '-I' + kernel_root / folder
endforeach
kernel_files = ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT0@']

# Between them, these have every kind of code and of scale. See the option `sampled_targets`.
sampled_formats = ['F16', 'Q3_K', 'Q4_K', 'IQ4_XS', 'IQ2_XS', 'IQ3_S', 'NVFP4', 'F8_E4M3', 'Int4']

# Each format's kernels are one translation unit, so that they compile side by side.
gpu_formats = []
format_header = import('fs').read(meson.project_source_root() / 'formats/include/nybble/format.h')
foreach line : format_header.split('enum class Format')[1].split('};')[0].split('\n')
  if line.startswith('  k')
    gpu_formats += line.split()[0].substring(1)
  endif
endforeach
