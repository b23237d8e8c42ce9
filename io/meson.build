public_includes += include_directories('include')
io_sources = files(
  'checkpoints/code_tiles.cc',
  'checkpoints/compressed_tensors.cc',
  'checkpoints/float_arrays.cc',
  'checkpoints/gptq_awq.cc',
  'checkpoints/grouped_arrays.cc',
  'checkpoints/module_parts.cc',
  'checkpoints/panels.cc',
  'checkpoints/quantization_config.cc',
  'checkpoints/quantized_modules.cc',
  'checkpoints/settings.cc',
  'checkpoints/small_floats.cc',
  'checkpoints/weight_only.cc',
  'container.cc',
  'gguf/gguf.cc',
  'gguf/gguf_header.cc',
  'gguf/scale_tensors.cc',
  'json.cc',
  'metadata.cc',
  'model_file.cc',
  'model_folder.cc',
  'safetensors/safetensors.cc',
  'signature.cc',
)
core_sources += io_sources

json_dep = dependency('nlohmann_json', include_type: 'system')
core_deps += json_dep
