tenure_builtin_plugin(cuda
  SOURCES context.cpp device.cpp event.cpp library.cpp pinned.cpp plugin.cpp pool.cpp stream.cpp
  LIBRARIES tenure_cuda_driver)
target_sources(tenure_plugin_cuda PRIVATE FILE_SET CXX_MODULES FILES cuda.cppm)
