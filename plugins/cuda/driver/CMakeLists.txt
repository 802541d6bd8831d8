# The wrapper of the driver that the cuda and graph plugins both use. Each links its own copy.
add_library(tenure_cuda_driver STATIC driver.cpp)
target_sources(tenure_cuda_driver PUBLIC FILE_SET CXX_MODULES FILES driver.cppm)
target_link_libraries(tenure_cuda_driver PUBLIC tenure tenure_cuda_headers tenure_support)
