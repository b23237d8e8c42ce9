public_includes += include_directories('include')
core_sources += files(
  'address_space.cc',
  'communicator.cc',
  'control.cc',
  'group.cc',
  'host_watch.cc',
  'mock_backend.cc',
  'operands.cc',
  'operation_checks.cc',
  'queue.cc',
  'timeline.cc',
)
