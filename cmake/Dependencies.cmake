# Other packages cache this choice, so without it the second configure would rebuild everything.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(fmt 11 REQUIRED)

# Adds an interface target for the folder that holds `header`.
function(tenure_find_headers target header package)
  set(roots ${CUDAToolkit_ROOT} ${CMAKE_PREFIX_PATH} $ENV{CUDA_HOME} $ENV{CUDA_PATH})
  find_path(${target}_DIR ${header} HINTS ${roots} PATHS /usr/local/cuda
            PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include nvvm/include)
  if(NOT ${target}_DIR)
    message(FATAL_ERROR "${header} not found: install ${package}, or add it to CMAKE_PREFIX_PATH")
  endif()
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE ${${target}_DIR})
endfunction()

# Only headers are taken from these: NVIDIA's libraries are opened at run time.
tenure_find_headers(tenure_boost_headers boost/asio/cancel_after.hpp "the headers of Boost 1.86")
tenure_find_headers(tenure_dlpack_headers dlpack/dlpack.h "DLPack 1.3")
tenure_find_headers(tenure_cuda_headers cuda.h "the CUDA 13 toolkit")
tenure_find_headers(tenure_nvrtc_headers nvrtc.h "NVRTC from the CUDA 13 toolkit")
tenure_find_headers(tenure_nvvm_headers nvvm.h "NVVM from the CUDA 13 toolkit")
tenure_find_headers(tenure_nvjitlink_headers nvJitLink.h "nvJitLink from the CUDA 13 toolkit")
tenure_find_headers(tenure_json_headers nlohmann/json.hpp "nlohmann/json 3")
tenure_find_headers(tenure_xxhash_headers xxhash.h "xxHash 0.8")
