cuda_kernel_reports = []
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
if not nvcc.found()
  subdir_done()
endif

# An nvcc may be left over from a removed toolkit, or refuse the host's compiler.
nvcc_version = run_command(nvcc, '--version', check: false).stdout().split('release ')[-1].split(',')[0]
nvcc_trial = run_command(
  [nvcc, '--verbose', '-std=c++20', '-x', 'cu', '-c', '/dev/null'],
  ['-o', meson.current_build_dir() / 'nvcc_trial.o'],
  check: false,
)
nvcc_fault = ''
# The first with cudaGetDriverEntryPointByVersion.
if nvcc_version != '' and nvcc_version.version_compare('<12.5')
  nvcc_fault = 'is of CUDA @0@, and 12.5 or later is needed'.format(nvcc_version)
elif nvcc_trial.returncode() != 0
  nvcc_fault = 'cannot compile an empty file; meson-logs/meson-log.txt has its message'
endif
if nvcc_fault != ''
  nvcc_fault = nvcc.full_path() + ' ' + nvcc_fault
  get_option('cuda').require(false, error_message: nvcc_fault)
  warning('Building without CUDA: ' + nvcc_fault)
  subdir_done()
endif

# A chip runs the code of an earlier one with its major version, and any later chip can run the PTX.
known_chips = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
nvidia_targets = []
foreach option : get_option('nvidia_targets')
  targets = [option]
  if option == 'all'
    targets = ['sm_75', 'sm_80', 'compute_80', 'sm_90a', 'sm_100', 'sm_120']
  elif option == 'native'
    targets = run_command(find_chips, 'nvidia', check: true).stdout().split()
  endif
  foreach target : targets
    if option != target and target.startswith('sm_') and target.strip('a') not in known_chips
      warning('CUDA @0@ does not know @1@, so that gets PTX'.format(nvcc_version, target))
      target = 'compute_80'
    endif
    nvidia_targets += target in nvidia_targets ? [] : target
  endforeach
endforeach
if nvidia_targets == []
  get_option('cuda').require(false, error_message: 'nvidia_targets=native found no GPU')
  message('Building without CUDA: this machine has no NVIDIA GPU')
  subdir_done()
endif

# The toolkit is the one that this nvcc belongs to.
cuda_root = nvcc_trial.stderr().split('#$ TOP=')[1].split('\n')[0]
cuda_library_dirs = [cuda_root / 'lib64', cuda_root / 'lib']
cuda_deps = [
  declare_dependency(compile_args: ['-isystem', cuda_root / 'include']),
  # Static, so that the application's own runtime can be another version and keeps its own errors.
  cpp.find_library('cudart_static', dirs: cuda_library_dirs, required: get_option('cuda')),
  cpp.find_library('rt'),
  dependency('dl'),
]
foreach dep : cuda_deps
  if not dep.found()
    subdir_done()
  endif
endforeach

if not cpp.has_header('cublas_v2.h', dependencies: cuda_deps[0], required: get_option('cuda'))
  subdir_done()
endif

nvcc_command = [nvcc, '-std=c++20', '-O3', '--expt-relaxed-constexpr', '-Xptxas=-v']
# Kernels fuse only where they say so: decoding is then exact, and they all round alike.
nvcc_command += '--fmad=false'
nvcc_command += ['-Xcompiler=-fPIC', '-Xcompiler=-fvisibility=hidden', '-Xfatbin=-compress-all']
nvcc_command += kernel_includes
sampled_gencodes = []
foreach target : nvidia_targets + get_option('sampled_targets')
  if not target.startswith('gfx')
    gencode = '-gencode=arch=compute_@0@,code=@1@'.format(target.split('_')[1], target)
    if target not in nvidia_targets
      sampled_gencodes += gencode
    elif gencode not in nvcc_command
      nvcc_command += gencode
    endif
  endif
endforeach
ccache = find_program('ccache', required: false)
if ccache.found()
  nvcc_command = [ccache, nvcc_command]
endif

kernel_units = {
  'attention': ['kernels/attention_table.cu', []],
  'common': ['kernels/common_table.cu', []],
  'prompts': ['kernels/hopper_prompt_table.cu', []],
}
foreach format : gpu_formats
  kernel_units += {format: ['kernels/format_table.cu', ['-DNYBBLE_FORMAT=k' + format]]}
endforeach
cuda_kernel_objects = []
cuda_wgmma_objects = []
foreach name, unit : kernel_units
  sampled = name in sampled_formats or name not in gpu_formats ? sampled_gencodes : []
  compiled = custom_target(
    'cuda-kernels-' + name,
    input: unit[0],
    output: [name + '.o', name + '.ptxas'],
    depfile: name + '.d',
    command: [compile_kernels, '@OUTPUT1@', nvcc_command, sampled, unit[1], kernel_files],
  )
  cuda_kernel_objects += compiled[0]
  cuda_wgmma_objects += name in gpu_formats or name == 'prompts' ? compiled[0] : []
  cuda_kernel_reports += compiled[1]
endforeach

nvidia_launcher_sources = files('cuda_status.cc', 'launcher.cc')
cuda_plugin = {
  'sources': [
    files('cublas_gemm.cc', 'cuda_vendor.cc', 'hopper_arguments.cc'),
    nvidia_launcher_sources,
    gpu_plugin_source,
    cuda_kernel_objects,
  ],
  'cpp_args': [
    '-DNYBBLE_HAS_SM_90A=@0@'.format('sm_90a' in nvidia_targets),
    '-DNYBBLE_NVIDIA_TARGETS="@0@"'.format(','.join(nvidia_targets)),
    '-DNYBBLE_CUDA_ROOT="@0@"'.format(cuda_root),
  ],
  'dependencies': [gpu_host_dep, cuda_deps],
}
