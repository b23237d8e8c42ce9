public_includes += include_directories('include')
base_sources = files('dtype.cc', 'input_file.cc')
core_sources += base_sources

# The core library uses only its macros.
icu_dep = dependency('icu-uc', include_type: 'system')
core_deps += icu_dep.partial_dependency(compile_args: true, includes: true)

# For programs only: these link ICU, and handle signals.
whole_file_sources = files('output_file.cc', 'whole_file.cc')
