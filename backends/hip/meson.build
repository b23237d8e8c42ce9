hip_kernel_reports = []
rocm_path = get_option('rocm_path')
if rocm_path == ''
  rocm_path = run_command('sh', '-c', 'printf %s "${ROCM_PATH:-/opt/rocm}"', check: true).stdout()
endif
hip_option = get_option('hip')
hip_args = []
if import('fs').is_dir(rocm_path / 'include')
  hip_args += ['-isystem', rocm_path / 'include']
endif
hip_version = {'prefix': '#include <hip/hip_version.h>', 'args': hip_args}

hip_targets = get_option('hip_targets')
if hip_targets == ['native']
  hip_targets = run_command(find_chips, 'amd', check: true).stdout().split()
endif

sampled_archs = []
if get_option('hip_platform') == 'amd'
  if hip_targets == []
    hip_option.require(false, error_message: 'hip_targets=native found no GPU')
    message('Building without HIP: this machine has no AMD GPU')
    subdir_done()
  endif
  hipcc = find_program(rocm_path / 'bin/hipcc', 'hipcc', required: hip_option)
  if not hipcc.found()
    subdir_done()
  endif
  hip_args += '-D__HIP_PLATFORM_AMD__'
  hip_command = [hipcc.full_path(), '-std=c++20', '-O3', '-fPIC', '-fvisibility=hidden', kernel_includes]
  # Kernels fuse only where they say so. Pairing their multiply-adds costs registers, and spills.
  hip_command += ['-ffp-contract=off', '-fno-slp-vectorize']
  hip_command += ['-Rpass-analysis=kernel-resource-usage', '-fno-caret-diagnostics']
  foreach target : hip_targets
    hip_command += '--offload-arch=' + target
  endforeach
  foreach target : get_option('sampled_targets')
    sampled_archs += target.startswith('gfx') and target not in hip_targets ? '--offload-arch=' + target : []
  endforeach
  # Debian's hipcc, for one, is installed with other things, and is too old.
  hipcc_trial = run_command(
    ['env', '-C', meson.global_build_root(), hip_command, '-include', 'hip/hip_runtime.h'],
    ['-x', 'hip', '-c', '/dev/null', '-o', meson.current_build_dir() / 'hipcc_trial.o'],
    check: false,
  )
  hipcc_fault = ''
  if hipcc_trial.returncode() != 0
    hipcc_fault = '@0@ cannot compile an empty file for @1@; meson-logs/meson-log.txt has its message'.format(
      hipcc.full_path(),
      ','.join(hip_targets),
    )
  elif cpp.compute_int('HIP_VERSION_MAJOR * 100 + HIP_VERSION_MINOR', kwargs: hip_version) < 602
    hipcc_fault = 'HIP 6.2 or later is needed: earlier ones free a graph that is still queued'
  endif
  if hipcc_fault != ''
    hip_option.require(false, error_message: hipcc_fault)
    warning('Building without HIP: ' + hipcc_fault)
    subdir_done()
  endif
  hip_deps = [cpp.find_library('amdhip64', dirs: rocm_path / 'lib', required: hip_option)]
  if not hip_deps[0].found()
    subdir_done()
  endif
  hip_launcher_sources = []
else
  if not hip_option.require(cuda_plugin != {}, error_message: 'hip_platform=nvidia needs CUDA').allowed()
    subdir_done()
  endif
  hip_deps = cuda_deps
  hip_launcher_sources = nvidia_launcher_sources
  hip_args += '-D__HIP_PLATFORM_NVIDIA__'
  if cpp.compute_int('HIP_VERSION_MAJOR', kwargs: hip_version) < 6
    hip_args += ['-include', meson.current_source_dir() / 'toolchain/hip52_cuda13.h']
  endif
  hip_command = [nvcc_command, '-x', 'cu', hip_args]
endif

hip_kernel_objects = []
foreach name : ['common'] + gpu_formats
  sampled = name in sampled_formats or name not in gpu_formats ? sampled_archs : []
  compiled = custom_target(
    'hip-kernels-' + name,
    input: name == 'common' ? 'kernels/common_table.hip' : 'kernels/format_table.hip',
    output: [name + '.o', name + '.report'],
    depfile: name + '.d',
    command: [compile_kernels, '@OUTPUT1@', hip_command, sampled, '-DNYBBLE_FORMAT=k' + name, kernel_files],
  )
  hip_kernel_objects += compiled[0]
  hip_kernel_reports += compiled[1]
endforeach

hip_plugin = {
  'sources': [
    files('hip_api.cc', 'hip_vendor.cc'),
    hip_launcher_sources,
    gpu_plugin_source,
    hip_kernel_objects,
  ],
  'cpp_args': [
    hip_args,
    '-DNYBBLE_HIP_TARGETS="@0@"'.format(','.join(hip_targets)),
  ],
  'dependencies': [gpu_host_dep, hip_deps],
}
