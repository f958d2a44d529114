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

msvc = cc.get_argument_syntax() == 'msvc'

# These let inline exp and log vectorise. -ffast-math would break both, and every NaN check.
vector_args = cc.get_supported_arguments(
  msvc ? ['/fp:contract'] : ['-fno-math-errno', '-fno-trapping-math', '-ffp-contract=fast'],
)

# The vector levels and their flags. cpu.pyx checks for the same instructions at import.
levels = {'baseline': []}
if host_machine.cpu_family() == 'x86_64' and msvc
  levels += {'avx2': ['/arch:AVX2'], 'avx512': ['/arch:AVX512']}
elif host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma']
  avx512 = ['-mavx512f', '-mavx512dq', '-mavx512cd', '-mavx512bw', '-mavx512vl']
  # Under its generic tuning gcc loads a vector again for each product that it enters.
  widest = cc.get_supported_arguments('-mprefer-vector-width=512', '-mtune=icelake-server')
  levels += {'avx2': avx2, 'avx512': avx2 + avx512 + widest}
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

# Sums may be reordered, which lets them vectorise but would ruin exp and log.
reordering = cc.get_supported_arguments(
  msvc ? ['/fp:fast'] : ['-fno-signed-zeros', '-fassociative-math'],
)

# Each module's own C flags.
modules = {
  'count_kernels': inlining,
  'gram_kernels': reordering,
  'hmm_kernels': lanes,
  'level_kernels': [],
  'tail_kernels': inlining,
}

# Every level lengthens the install, so AVX-512 is built only for the modules that gain from it.
gain_from_avx512 = ['count_kernels', 'gram_kernels', 'hmm_kernels', 'tail_kernels']

foreach name, module_args : modules
  source = custom_target(
    input: f'@name@.pyx',
    output: f'@name@.c',
    depfile: f'@name@.c.dep',
    command: [
      meson.get_compiler('cython').cmd_array(), '-3', '--depfile', directives,
      '--module-name', f'sgdyn._native.@name@', '@INPUT@', '-o', '@OUTPUT@',
    ],
  )
  foreach level, level_args : levels
    if level != 'avx512' or name in gain_from_avx512
      # One C file serves every level. Python finds a module's entry point by its file's name.
      entry_point = f'-DPyInit_@name@=PyInit_@name@_@level@'
      py.extension_module(
        f'@name@_@level@', source,
        c_args: [entry_point, vector_args, level_args, module_args],
        dependencies: numpy_dep,
        subdir: 'sgdyn/_native',
        install: true,
      )
    endif
  endforeach
  py.install_sources(f'@name@.pyi', subdir: 'sgdyn/_native')
endforeach

py.extension_module(
  'cpu', 'cpu.pyx', cython_args: directives, subdir: 'sgdyn/_native', install: true,
)
py.install_sources('__init__.py', 'cpu.pyi', subdir: 'sgdyn/_native')
