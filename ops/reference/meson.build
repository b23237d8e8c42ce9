# Not part of the core library: the command, the conformance suite and the tests link it beside
# nybble_dep or nybble_internal_dep.
reference_lib = static_library(
  'nybble-reference',
  'attention.cc',
  'layers.cc',
  'recurrent.cc',
  'reference.cc',
  include_directories: [root_include, public_includes],
  dependencies: abseil_deps,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)
reference_dep = declare_dependency(link_with: reference_lib, include_directories: root_include)
