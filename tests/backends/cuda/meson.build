test(
  'cuda-targets',
  executable('targets_test', 'targets_test.cc', dependencies: [test_dep, nybble_dep], kwargs: test_build),
  suite: 'gpu',
  kwargs: test_run,
)

if cuda_plugin != {}
  test(
    'cuda-kernel-resources',
    find_program('python3'),
    args: [check_kernels, cuda_kernel_reports],
    suite: 'gpu',
  )
  if 'sm_90a' in nvidia_targets
    test(
      'cuda-kernel-operands',
      find_program('python3'),
      args: [files('check_operands.py'), cuda_wgmma_objects],
      suite: 'gpu',
      timeout: 600,
    )
  endif
endif
