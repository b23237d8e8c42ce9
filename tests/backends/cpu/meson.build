test(
  'cpu',
  executable(
    'cpu_test',
    'borrowed_threads_test.cc',
    'host_test.cc',
    'kernels_test.cc',
    'packing_test.cc',
    'threads_test.cc',
    dependencies: [test_dep, nybble_internal_dep],
    kwargs: test_build,
  ),
  suite: 'cpu',
  kwargs: test_run,
)

test(
  'cpu-amx',
  executable(
    'amx_test',
    'amx_test.cc',
    'bf16_test.cc',
    cpp_args: [
      '-DNYBBLE_ISA=scalar::stand_in',
      '-DNYBBLE_ISA_LANES=4',
      '-DNYBBLE_ISA_HEADER="tests/backends/cpu/amx_stand_in.h"',
      '-ffp-contract=off',
    ],
    dependencies: [test_dep, nybble_internal_dep],
    kwargs: test_build,
  ),
  suite: 'cpu',
  kwargs: test_run,
)

nm = find_program('nm', required: false)
instrumented = get_option('b_sanitize') != 'none' or get_option('b_coverage')
foreach isa, kernels : cpu_kernel_libraries
  # It skips where the processor lacks the instructions.
  test(
    'conformance-cpu-' + isa,
    conformance_test,
    args: ['--backend', 'cpu'],
    env: {'NYBBLE_CPU_ISA': isa, 'NYBBLE_REQUIRE': ''},
    suite: ['conformance', 'cpu-isa'],
    kwargs: test_run,
  )
  if isa != 'scalar' and nm.found() and not instrumented
    test(
      'cpu-symbols-' + isa,
      find_program('check-symbols'),
      args: [nm.full_path(), cpu_isa_namespaces.get(isa, isa), kernels],
      suite: 'cpu-isa',
    )
  endif
endforeach
