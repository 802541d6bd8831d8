tenure_builtin_plugin(nvrtc SOURCES plugin.cpp LIBRARIES tenure_cuda_headers)
