tenure_find_cuda_libraries(libraries cublas cublasLt cufft cusparse)
if(NOT libraries)
  return()
endif()

# Shared, because nvcc's host compiler may use a newer C library than the toolchain links with.
add_library(library_steps SHARED)
set_target_properties(library_steps PROPERTIES LINKER_LANGUAGE CXX)
tenure_link_nvcc_source(library_steps steps.cu)
tenure_link_nvcc_source(library_steps chevrons.cu --extended-lambda -gencode=arch=compute_75,code=sm_75
                        -gencode=arch=compute_90,code=sm_90 --default-stream=per-thread
                        -Werror=all-warnings -Xcompiler=-Wall,-Wextra)
target_link_libraries(library_steps PRIVATE tenure::cu ${libraries})
tenure_bundle(library_steps lib)

tenure_test(library SOURCES *_test.cpp LIBRARIES library_steps)
target_link_options(library_tests PRIVATE LINKER:--allow-shlib-undefined)
if(TENURE_BUILD_EXAMPLES)
  add_dependencies(library_tests porting_before porting_after porting_without_wait)
endif()

add_test(NAME cu.refuses.TEMPLATE
         COMMAND ${TENURE_NVCC} -cuda -DTEMPLATE -I${PROJECT_SOURCE_DIR}/modules/c/include
                 -I${PROJECT_SOURCE_DIR}/modules/tensor/include -o template.ii
                 ${PROJECT_SOURCE_DIR}/tests/modules/c/wrong.cu)
set_tests_properties(cu.refuses.TEMPLATE PROPERTIES
                     PASS_REGULAR_EXPRESSION "tenure: .*Write a template's arguments")
