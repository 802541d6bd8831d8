if(NOT TENURE_NVCC_WORKS)
  return()
endif()

# The CUDA runtime opens the real driver, so nothing here runs on the simulated one.
tenure_test(nvcc SOURCES *_test.cpp)
tenure_link_nvcc_source(nvcc_tests linked.cu)
tenure_embed_kernels(nvcc_tests embedded_kernels embedded.cu ARCHITECTURES 75 OPTIONS -DFACTOR=3)
tenure_embed_kernels(nvcc_tests early_kernels embedded.cu EARLY_START ARCHITECTURES 75 90
                     OPTIONS -DFACTOR=2)

add_library(closable MODULE)
set_target_properties(closable PROPERTIES LINKER_LANGUAGE CXX)
tenure_link_nvcc_source(closable closable.cu -gencode=arch=compute_75,code=sm_75
                        -gencode=arch=compute_90,code=sm_90)
target_link_libraries(closable PRIVATE tenure::cu)
tenure_bundle(closable tests)
add_dependencies(nvcc_tests closable)
