public_includes += include_directories('include')
base_sources = files('dtype.cc', 'input_file.cc')
core_sources += base_sources

# For programs only: it handles signals while it writes.
whole_file_sources = files('whole_file.cc')
