python.install_sources(
  '__init__.py',
  '__main__.py',
  '_arrays.py',
  '_backend.py',
  '_call.py',
  '_core.pyi',
  '_errors.py',
  '_model.py',
  '_stream.py',
  '_weights.py',
  'ops.py',
  'py.typed',
  'testing.py',
  'torch/__init__.py',
  'torch/_checkpoint.py',
  'torch/_gguf_layout.py',
  'torch/_linear.py',
  'torch/_matching.py',
  'torch/_ops.py',
  'torch/_runtime.py',
  'torch/_state.py',
  subdir: 'nybble',
  preserve_path: true,
)

python_bundle = custom_target(
  'python-bundle',
  input: [python_extension, nybble_command, nybble_lib, plugins],
  output: [import('fs').name(python_extension.full_path()), '_bundled'],
  command: [python, files('../bundle.py'), find_program('patchelf'), '@OUTPUT@', '@INPUT@'],
  install: true,
  install_dir: python.get_install_dir() / 'nybble',
  install_tag: 'python-runtime',
)

# What pip builds.
alias_target('python', python_bundle)
