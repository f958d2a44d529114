project(
  'sgdyn', 'c', 'cython',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=c11'],
)

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')

subdir('sgdyn/_native')

install_subdir(
  'sgdyn',
  install_dir: py.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: [
    '_native',
    '__pycache__',
    '_base/__pycache__',
    'counts/__pycache__',
    'datasets/__pycache__',
    'hmm/__pycache__',
    'replicate/__pycache__',
    'sarmanov/__pycache__',
  ],
)
