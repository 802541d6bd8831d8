# The CUDA runtime and nvcc, for the tests, examples and benchmarks that live beside them. Both are
# optional, and the product uses neither.
find_library(TENURE_CUDART cudart_static HINTS ${tenure_cuda_headers_DIR}/.. PATH_SUFFIXES lib lib64)
if(TENURE_CUDART)
  add_library(tenure_cudart INTERFACE)
  target_link_libraries(tenure_cudart INTERFACE tenure_cuda_headers ${TENURE_CUDART}
                        Threads::Threads ${CMAKE_DL_LIBS} rt)
endif()

_tenure_find_nvcc()
if(TENURE_NVCC AND TENURE_CUDART AND NOT DEFINED TENURE_NVCC_WORKS)
  # It needs a host compiler that it knows, which need not be this build's.
  execute_process(COMMAND ${TENURE_NVCC} -E -x cu /dev/null RESULT_VARIABLE failed
                  OUTPUT_QUIET ERROR_QUIET)
  string(COMPARE EQUAL "${failed}" 0 works)
  set(TENURE_NVCC_WORKS ${works} CACHE INTERNAL "")
endif()
if(NOT TENURE_NVCC_WORKS)
  message(STATUS "No working nvcc: its tests and benchmark are left out")
endif()

# Compiles a source to an object, and sets `result` to its path. Its PTX runs on any GPU that Tenure
# does. Further arguments are flags for nvcc.
function(tenure_compile_with_nvcc result source)
  cmake_path(ABSOLUTE_PATH source)
  cmake_path(GET source FILENAME name)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d
    COMMAND ${TENURE_NVCC} -c -O2 -arch=compute_75 -Xcompiler=-fPIC -I${PROJECT_SOURCE_DIR}
            -I${PROJECT_SOURCE_DIR}/modules/c/include -I${PROJECT_SOURCE_DIR}/modules/tensor/include ${ARGN}
            -MD -MF ${object}.d -o ${object} ${source}
    VERBATIM)
  set(${result} ${object} PARENT_SCOPE)
endfunction()

# Links a source with <<<>>> in it into a target. Further arguments are flags for nvcc.
function(tenure_link_nvcc_source target source)
  tenure_compile_with_nvcc(object ${source} ${ARGN})
  target_sources(${target} PRIVATE ${object})
  target_link_libraries(${target} PRIVATE tenure_cudart)
endfunction()

# Sets `result` to the paths of the named libraries of nvcc's toolkit, or to nothing if one is missing.
# They need a GPU, so a sanitizer's build, which would have nothing to run, gets nothing either.
function(tenure_find_cuda_libraries result)
  set(${result} "" PARENT_SCOPE)
  if(NOT TENURE_NVCC_WORKS OR CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    return()
  endif()
  file(REAL_PATH ${TENURE_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH tools)
  foreach(name IN LISTS ARGN)
    find_library(TENURE_LIBRARY_${name} ${name} HINTS ${tools}/.. PATH_SUFFIXES lib64 lib)
    if(NOT TENURE_LIBRARY_${name})
      message(STATUS "No ${name}: the tests and examples that need it are left out")
      return()
    endif()
    list(APPEND paths ${TENURE_LIBRARY_${name}})
  endforeach()
  set(${result} ${paths} PARENT_SCOPE)
endfunction()
