# The toolchain that ./dev provisions into .toolchain/.
name: tenure
channels:
  - conda-forge
dependencies:
  - clangxx=22
  - clang-tools=22
  - compiler-rt=22
  - gxx_linux-64=15
  - sysroot_linux-64=2.28
  - cmake=4
  - ninja=1
  - dlpack=1.3
  - fmt=12
  - libboost-headers=1.91
  - benchmark=1.9
  - gtest=1
  - cuda-version=13.0
  - cuda-nvrtc-dev
  - libnvjitlink-dev=13.0
  - cuda-nvvm-impl
  - cuda-nvvm-dev_linux-64
  - cuda-cudart-dev
  - cuda-driver-dev
  - cuda-cccl
  - cuda-crt-dev_linux-64
  - cuda-nvvm-tools
  - python=3.12
  - numpy=2
  - matplotlib-base=3
  - pip
  - nanobind=2.12
  - scikit-build-core=1
  - pytest=9
  - ruff=0.16
  - mypy=1.20
  - nlohmann_json=3.12
  - xxhash=0.8
