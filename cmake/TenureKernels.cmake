# Sets TENURE_NVCC, unless it is set already or there is no nvcc.
function(_tenure_find_nvcc)
  find_program(TENURE_NVCC nvcc HINTS ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH}
               PATHS /usr/local/cuda PATH_SUFFIXES bin)
endfunction()

# Makes `fatbin` from one PTX file for each architecture, to which `tenure compile` has given an early
# start. The fatbin is not compressed, since Tenure must read which kernels have one.
function(_tenure_fatbin_with_early_start fatbin source architectures options)
  if(TARGET tenure_command)
    set(tenure tenure_command)
  else()
    set(tenure ${TENURE_COMMAND})
  endif()
  file(REAL_PATH ${TENURE_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH tools)
  find_program(TENURE_FATBINARY fatbinary HINTS ${tools} REQUIRED)
  if(NOT architectures)
    # These are the ones of -arch=all-major.
    execute_process(COMMAND ${TENURE_NVCC} --list-gpu-code OUTPUT_VARIABLE known
                    COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "[0-9]+" architectures "${known}")
    list(SORT architectures COMPARE NATURAL)
    list(POP_FRONT architectures oldest)
    list(FILTER architectures INCLUDE REGEX "0$")
    list(PREPEND architectures ${oldest})
  endif()
  foreach(sm IN LISTS architectures)
    set(stem ${fatbin}.${sm})
    add_custom_command(OUTPUT ${stem}.cubin ${stem}.ptx DEPENDS ${source} ${tenure} DEPFILE ${stem}.d
      COMMAND ${TENURE_NVCC} -ptx -arch=compute_${sm} "${options}" -MD -MF ${stem}.d -MT ${stem}.cubin
              -o ${stem}.plain.ptx ${source}
      COMMAND ${tenure} compile --early-start --arch sm_${sm} -o ${stem}.ptx ${stem}.plain.ptx
      COMMAND ${TENURE_NVCC} -cubin -arch=sm_${sm} "${options}" -o ${stem}.cubin ${stem}.ptx
      COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND cubins ${stem}.cubin)
    list(APPEND images --image3=kind=elf,sm=${sm},file=${stem}.cubin)
    set(last_ptx --image3=kind=ptx,sm=${sm},file=${stem}.ptx)
  endforeach()
  add_custom_command(OUTPUT ${fatbin} DEPENDS ${cubins}
    COMMAND ${TENURE_FATBINARY} -64 --compress=false --create=${fatbin} ${images} ${last_ptx} VERBATIM)
endfunction()

# tenure_embed_kernels(<target> <name> <source.cu> [EARLY_START] [ARCHITECTURES <sm>...] [OPTIONS <option>...])
#
# Compiles the source to a fatbin with nvcc, and links that into the target. <name>.hpp declares
# `std::span<const std::byte> <name>()`, for Device::load. Each architecture, such as 90 or 90a, gets
# machine code, and the last also PTX. Without any, nvcc's all-major is used. OPTIONS go to nvcc.
# EARLY_START does what the compile option early_start does.
function(tenure_embed_kernels target name source)
  cmake_parse_arguments(PARSE_ARGV 3 arg "EARLY_START" "" "ARCHITECTURES;OPTIONS")
  if(arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "tenure_embed_kernels: unexpected '${arg_UNPARSED_ARGUMENTS}'; it takes "
                        "one source, then EARLY_START, ARCHITECTURES and OPTIONS")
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
  set(options "$<LIST:TRANSFORM,$<FILTER:${includes},INCLUDE,.>,PREPEND,-I>" ${arg_OPTIONS})
  if(arg_EARLY_START)
    _tenure_fatbin_with_early_start(${fatbin} ${source} "${arg_ARCHITECTURES}" "${options}")
  else()
    add_custom_command(OUTPUT ${fatbin} DEPENDS ${source} DEPFILE ${fatbin}.d
      COMMAND ${TENURE_NVCC} -fatbin ${targets} "${options}" -MD -MF ${fatbin}.d -o ${fatbin} ${source}
      COMMAND_EXPAND_LISTS VERBATIM)
  endif()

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
