# NVIDIA's libraries need a GPU, so a sanitizer's build would have nothing to run.
if(NOT TENURE_NVCC_WORKS OR CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  return()
endif()

file(REAL_PATH ${TENURE_NVCC} nvcc)
cmake_path(GET nvcc PARENT_PATH tools)
foreach(name cublas cublasLt cufft cusparse)
  find_library(TENURE_LIBRARY_${name} ${name} HINTS ${tools}/.. PATH_SUFFIXES lib64 lib)
  if(NOT TENURE_LIBRARY_${name})
    message(STATUS "No ${name}: the tests of NVIDIA's libraries are left out")
    return()
  endif()
  list(APPEND libraries ${TENURE_LIBRARY_${name}})
endforeach()

# Shared, because nvcc's host compiler may use a newer C library than the toolchain links with.
add_library(library_steps SHARED)
set_target_properties(library_steps PROPERTIES LINKER_LANGUAGE CXX)
tenure_link_nvcc_source(library_steps steps.cu)
target_link_libraries(library_steps PRIVATE tenure::cu ${libraries})
tenure_bundle(library_steps lib)

tenure_test(library SOURCES *_test.cpp LIBRARIES library_steps)
target_link_options(library_tests PRIVATE LINKER:--allow-shlib-undefined)
