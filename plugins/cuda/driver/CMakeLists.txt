# The driver, as the cuda and graph plugins both use it. Each links a copy of its own.
add_library(tenure_cuda_driver STATIC driver.cpp)
target_sources(tenure_cuda_driver PUBLIC FILE_SET CXX_MODULES FILES driver.cppm)
target_link_libraries(tenure_cuda_driver PUBLIC tenure tenure_cuda_headers tenure_support)
