public_includes += include_directories('include')
formats_sources = files(
  'format.cc',
  'group_fit.cc',
  'group_order.cc',
  'quantize.cc',
  'random_weights.cc',
  'rows.cc',
  'sharding.cc',
  'slices.cc',
  'weights_source.cc',
)
core_sources += formats_sources
