core_sources += files(
  'attention.cc',
  'book_packing.cc',
  'cached_heads.cc',
  'choice.cc',
  'cpu_backend.cc',
  'elementwise.cc',
  'execute.cc',
  'host.cc',
  'layout.cc',
  'matrix.cc',
  'nodes.cc',
  'packing.cc',
  'product.cc',
  'prologue.cc',
  'queue.cc',
  'recurrent.cc',
  'rope.cc',
  'routing.cc',
  'sample.cc',
  'thread_pool.cc',
  'views.cc',
)

# Each instruction set's 32-bit lanes and flags. Only the kernels are compiled with these, and
# host.cc checks the processor before any of them runs.
cpu_isas = {'scalar': [4, []]}
if host_machine.cpu_family() == 'x86_64'
  cpu_isas += {
    'avx2': [8, ['-mavx2', '-mfma', '-mf16c']],
    'avx512': [16, ['-mavx512f', '-mavx512bw', '-mavx512vl', '-mavx512vnni', '-mfma', '-mf16c']],
  }
  cpu_isas += {
    'avx_vnni': [8, [cpu_isas['avx2'][1], '-mavxvnni']],
    'amx': cpu_isas['avx512'],  # Its own instructions are assembly.
  }
elif host_machine.cpu_family() == 'aarch64'
  cpu_isas += {
    'neon': [4, ['-march=armv8.2-a+dotprod']],
    'i8mm': [4, ['-march=armv8.2-a+dotprod+i8mm']],
  }
endif

# A set that extends another is inside that one's namespace, and so inherits its primitives.
cpu_isa_namespaces = {'avx_vnni': 'avx2::vnni', 'amx': 'avx512::amx', 'i8mm': 'neon::i8mm'}

cpu_kernel_libraries = {}
foreach isa, settings : cpu_isas
  kernels = static_library(
    'nybble-cpu-' + isa,
    'kernels/table.cc',
    cpp_args: [
      settings[1],
      '-DNYBBLE_ISA=' + cpu_isa_namespaces.get(isa, isa),
      '-DNYBBLE_ISA_LANES=@0@'.format(settings[0]),
      '-DNYBBLE_ISA_HEADER="backends/cpu/kernels/isa_@0@.h"'.format(isa),
      # Every kernel must round alike, so none fuses what the source does not.
      '-ffp-contract=off',
    ],
    include_directories: [root_include, public_includes],
    gnu_symbol_visibility: 'inlineshidden',
    # In every kind of build, because NYBBLE_KERNEL relies on inlining.
    override_options: ['optimization=2'],
    pic: true,
  )
  cpu_kernel_libraries += {isa: kernels}
  core_parts += kernels
endforeach
