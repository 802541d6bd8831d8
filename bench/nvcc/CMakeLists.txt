if(NOT TENURE_NVCC_WORKS)
  return()
endif()

add_executable(nvcc_bench nvcc_bench.cpp)
tenure_link_nvcc_source(nvcc_bench chevrons.cu)
target_link_libraries(nvcc_bench PRIVATE tenure_bench_support)
add_dependencies(nvcc_bench tenure_plugins)
tenure_bundle(nvcc_bench bench)
