numpy_dir = run_command(
  py, '-c', 'import numpy; print(numpy.__path__[0])', check: true,
).stdout().strip()

# A flag, because meson refuses absolute include paths into a virtual environment in the checkout.
numpy_dep = declare_dependency(
  compile_args: [
    '-I' + numpy_dir / '_core' / 'include',
    '-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION',
  ],
  dependencies: [
    cc.find_library('npyrandom', dirs: numpy_dir / 'random' / 'lib'),
    cc.find_library('npymath', dirs: numpy_dir / '_core' / 'lib'),
    cc.find_library('m', required: false),
  ],
)

# These let inline exp and log vectorise. -ffast-math would break both, and every NaN check.
vector_args = cc.get_supported_arguments(
  '-fno-math-errno', '-fno-trapping-math', '-ffp-contract=fast',
)

levels = {'baseline': []}
if host_machine.cpu_family() == 'x86_64' and cc.get_argument_syntax() == 'gcc'
  levels += {'avx2': ['-mavx2', '-mfma']}
endif

# A build for the sanitizers also checks every index.
checked = (get_option('b_sanitize') != 'none').to_string('True', 'False')
directives = [
  '-I', meson.project_source_root(),
  '-X', f'boundscheck=@checked@,initializedcheck=@checked@,wraparound=False,cdivision=True',
]

# A loop vectorises only if all that it calls is inlined.
inlining = cc.get_supported_arguments(
  '--param=max-inline-insns-single=1000',
  '--param=inline-unit-growth=400',
  '--param=large-function-growth=1000',
)

# gcc must vectorise a loop over 16 lanes, not unroll it first or make it a memcpy.
lanes = cc.get_supported_arguments(
  '--param=max-completely-peel-times=3',
  '-fno-tree-loop-distribute-patterns',
  '-fno-loop-unroll-and-jam',
)

# Each module is built once per vector level, with its own extra C flags.
modules = {
  'count_kernels': inlining,
  'gram_kernels': cc.get_supported_arguments('-fno-signed-zeros', '-fassociative-math'),
  'hmm_kernels': lanes,
  'tail_kernels': inlining,
}

foreach name, module_args : modules
  foreach level, level_args : levels
    py.extension_module(
      f'@name@_@level@', f'@name@.pyx',
      cython_args: directives + ['--module-name', f'sgdyn._native.@name@_@level@'],
      c_args: vector_args + level_args + module_args,
      dependencies: numpy_dep,
      subdir: 'sgdyn/_native',
      install: true,
    )
  endforeach
  py.install_sources(f'@name@.pyi', subdir: 'sgdyn/_native')
endforeach

py.extension_module(
  'cpu', 'cpu.pyx', cython_args: directives, subdir: 'sgdyn/_native', install: true,
)
py.install_sources('__init__.py', 'cpu.pyi', subdir: 'sgdyn/_native')
