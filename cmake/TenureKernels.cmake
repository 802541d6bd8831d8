# Sets TENURE_NVCC, unless it is set already or there is no nvcc.
function(_tenure_find_nvcc)
  find_program(TENURE_NVCC nvcc HINTS ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH}
               PATHS /usr/local/cuda PATH_SUFFIXES bin)
endfunction()

# Builds `fatbin` for EARLY_START. For each architecture, nvcc makes PTX, `tenure compile` adds the
# early start to it, and nvcc assembles the result. The fatbin is not compressed, because Tenure
# must read which kernels have an early start.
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
    # Chooses the architectures that -arch=all-major would.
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

# tenure_embed_kernels(<target> <name> <source.cu>
#                      [EARLY_START] [ARCHITECTURES <sm>...] [OPTIONS <option>...])
#
# Compiles a CUDA source to a fatbin with nvcc, at build time, and embeds the fatbin in a target.
#
# - `<target>`: an existing executable or library. It gets a generated source file, and a private
#   include folder that has `<name>.hpp`.
# - `<name>`: a C++ identifier. `<name>.hpp` declares `std::span<const std::byte> <name>()`, which
#   returns the fatbin for `Device::load`.
# - `<source.cu>`: one source file. A relative path starts at the current source folder. The source
#   can include Tenure's headers for kernels, and is compiled again when a header changes.
# - `EARLY_START`: lets each kernel start before the previous one has ended, as the compile option
#   `early_start` does. The fatbin is then not compressed. This needs the `tenure` command, and the
#   `fatbinary` that comes with nvcc.
# - `ARCHITECTURES`: compute capabilities, such as `80` or `90a`. Each gets machine code, and the
#   last also gets PTX. The default is nvcc's `all-major`.
# - `OPTIONS`: further options for nvcc, such as `-lineinfo`. The target's own include folders and
#   definitions are not passed on.
#
# Set the variable `TENURE_NVCC` to choose the nvcc. Otherwise it is looked for in
# `CUDAToolkit_ROOT`, `$CUDA_HOME`, `$CUDA_PATH`, the `PATH` and `/usr/local/cuda`. Configuring
# fails if there is none.
#
# For example, after this call `device.load(my_kernels()).kernel("saxpy")` gives a kernel:
#
#     tenure_embed_kernels(app my_kernels kernels.cu ARCHITECTURES 80 90a OPTIONS -lineinfo)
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
