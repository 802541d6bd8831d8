# Sets TENURE_NVCC, unless it is set already or there is no nvcc.
function(_tenure_find_nvcc)
  find_program(TENURE_NVCC nvcc HINTS ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH}
               PATHS /usr/local/cuda PATH_SUFFIXES bin)
endfunction()

# tenure_embed_kernels(<target> <name> <source.cu> [ARCHITECTURES <sm>...] [OPTIONS <option>...])
#
# Compiles the source to a fatbin with nvcc, and links that into the target. <name>.hpp declares
# `std::span<const std::byte> <name>()`, for Device::load. Each architecture, such as 90 or 90a, gets
# machine code, and the last also PTX. Without any, nvcc's all-major is used. OPTIONS go to nvcc.
function(tenure_embed_kernels target name source)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "" "ARCHITECTURES;OPTIONS")
  if(arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "tenure_embed_kernels: unexpected '${arg_UNPARSED_ARGUMENTS}'; it takes "
                        "one source, then ARCHITECTURES and OPTIONS")
  endif()
  if(NOT name MATCHES "^[A-Za-z_][A-Za-z0-9_]*$")
    message(FATAL_ERROR "tenure_embed_kernels: '${name}' names a function, so it must be an identifier")
  endif()
  _tenure_find_nvcc()
  if(NOT TENURE_NVCC)
    message(FATAL_ERROR "tenure_embed_kernels: no nvcc; install the CUDA toolkit, or set TENURE_NVCC")
  endif()

  set(targets -arch=all-major)
  if(arg_ARCHITECTURES)
    list(TRANSFORM arg_ARCHITECTURES REPLACE "^(.+)$" "-gencode=arch=compute_\\1,code=sm_\\1"
         OUTPUT_VARIABLE targets)
    list(GET arg_ARCHITECTURES -1 last)
    list(APPEND targets -gencode=arch=compute_${last},code=compute_${last})
  endif()
  cmake_path(ABSOLUTE_PATH source)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target}_kernels)
  set(fatbin ${folder}/${name}.fatbin)
  # Tenure's own include folder has the headers for kernels.
  set(includes "$<TARGET_PROPERTY:tenure::tenure,INTERFACE_INCLUDE_DIRECTORIES>")
  add_custom_command(OUTPUT ${fatbin} DEPENDS ${source} DEPFILE ${fatbin}.d
    COMMAND ${TENURE_NVCC} -fatbin ${targets} "$<LIST:TRANSFORM,$<FILTER:${includes},INCLUDE,.>,PREPEND,-I>"
            ${arg_OPTIONS} -MD -MF ${fatbin}.d -o ${fatbin} ${source}
    COMMAND_EXPAND_LISTS VERBATIM)

  file(CONFIGURE OUTPUT ${folder}/${name}.hpp @ONLY CONTENT [[
#pragma once
#include <cstddef>
#include <span>
std::span<const std::byte> @name@() noexcept;
]])
  file(CONFIGURE OUTPUT ${folder}/${name}.cpp @ONLY CONTENT [[
#include "@name@.hpp"
asm(R"(
  .pushsection .rodata
  .balign 16
@name@_fatbin_begin:
  .incbin "@fatbin@"
@name@_fatbin_end:
  .popsection
)");
extern "C" __attribute__((visibility("hidden"))) const std::byte @name@_fatbin_begin[], @name@_fatbin_end[];
std::span<const std::byte> @name@() noexcept { return {@name@_fatbin_begin, @name@_fatbin_end}; }
]])
  set_source_files_properties(${folder}/${name}.cpp TARGET_DIRECTORY ${target}
                              PROPERTIES OBJECT_DEPENDS ${fatbin} CXX_SCAN_FOR_MODULES OFF)
  target_sources(${target} PRIVATE ${folder}/${name}.cpp)
  target_include_directories(${target} PRIVATE ${folder})
endfunction()
